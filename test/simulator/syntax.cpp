// Parses PTX.
#include "test/simulator/syntax.h"

#include <algorithm>
#include <bit>
#include <cctype>
#include <cstdlib>

#include "jit/support/math.h"

namespace kiln::sim {
namespace {

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }

class Lexer {
 public:
  explicit Lexer(const Module& module) : path_(module.path), rest_(module.text) { next(); }

  // Empty at the end of the text.
  std::string_view peek() const { return token_; }
  int line() const { return line_; }

  std::string_view next() {
    const std::string_view taken = token_;
    skip_blanks();
    token_ = rest_.substr(0, token_length());
    rest_.remove_prefix(token_.size());
    return taken;
  }

  bool accept(std::string_view token) {
    if (token_ != token) return false;
    next();
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) refuse(fmt::format("\"{}\"", token));
  }

  u64 number() {
    if (token_.empty() || !is_digit(token_[0])) refuse("a number");
    return std::strtoull(next().data(), nullptr, 0);
  }

  void skip_line() {
    for (const int line = line_; line_ == line && !token_.empty();) next();
  }

  [[noreturn]] void refuse(std::string_view wanted) const {
    fault("{}:{}: expected {}, but found \"{}\"", path_, line_, wanted, token_);
  }

 private:
  void skip_blanks() {
    while (!rest_.empty()) {
      std::size_t length = std::isspace(static_cast<unsigned char>(rest_[0])) != 0 ? 1 : 0;
      if (rest_.starts_with("//")) length = std::min(rest_.find('\n'), rest_.size());
      if (rest_.starts_with("/*")) length = std::min(rest_.find("*/"), rest_.size() - 2) + 2;
      if (length == 0) return;
      line_ += static_cast<int>(std::count(rest_.begin(), rest_.begin() + length, '\n'));
      rest_.remove_prefix(length);
    }
  }

  std::size_t token_length() const {
    if (rest_.starts_with('"')) return rest_.find('"', 1) + 1;
    std::size_t length = 0;
    while (length < rest_.size()) {
      const char letter = rest_[length];
      // A directive's attributes may follow it without a space, as in ".reg.b32".
      if (letter == '.' && length > 0 && rest_[0] == '.') break;
      if (std::isalnum(static_cast<unsigned char>(letter)) != 0 ||
          std::string_view("_$%.").find(letter) != std::string_view::npos) {
        ++length;
      } else if (rest_.substr(length).starts_with("::")) {
        length += 2;
      } else {
        break;
      }
    }
    return std::max<std::size_t>(length, 1);
  }

  std::string_view path_, rest_, token_;
  int line_ = 1;
};

class Parser {
 public:
  explicit Parser(Module& module) : module_(module), lexer_(module) {}

  void parse_module() {
    Scope& outermost = module_.scopes.emplace_back();
    while (!lexer_.peek().empty()) {
      if (is_one_of({".version", ".target", ".address_size", ".file", ".pragma"})) {
        lexer_.skip_line();
      } else if (is_one_of({".visible", ".extern", ".weak"})) {
        lexer_.next();
      } else if (is_one_of({".entry", ".func"})) {
        parse_function(outermost);
      } else {
        parse_declaration(outermost);
        lexer_.expect(";");
      }
    }
    module_.dynamic_shared_start = round_up(shared_bytes_, dynamic_shared_align_);
  }

 private:
  bool is_one_of(std::initializer_list<std::string_view> tokens) const {
    return std::find(tokens.begin(), tokens.end(), lexer_.peek()) != tokens.end();
  }

  void parse_function(const Scope& outermost) {
    Scope& scope = module_.scopes.emplace_back(Scope{&outermost});
    Function read{.is_entry = lexer_.next() == ".entry"};
    if (!read.is_entry) read.results = parse_parameters(scope, false);
    read.name = lexer_.next();
    param_bytes_ = 0;
    read.parameters = parse_parameters(scope, read.is_entry);
    while (lexer_.peek().starts_with('.')) {
      const std::string_view directive = lexer_.next();
      if (directive == ".noreturn") continue;
      auto product = static_cast<u32>(lexer_.number());
      while (lexer_.accept(",")) product *= lexer_.number();
      if (directive == ".maxntid" || directive == ".reqntid") read.max_threads = product;
      if (directive == ".minnctapersm") read.min_blocks = product;
    }
    Function& function = module_.functions[read.name] = read;
    if (lexer_.accept(";")) return;
    function.first_statement = static_cast<int>(module_.statements.size());
    lexer_.expect("{");
    parse_block(scope, function);
    module_.statements.push_back({lexer_.line(), "ret", &scope, &function, {}, "ret"});
  }

  std::vector<const Symbol*> parse_parameters(Scope& scope, bool of_entry) {
    std::vector<const Symbol*> parameters;
    if (!lexer_.accept("(")) return parameters;
    while (!lexer_.accept(")")) {
      parameters.push_back(parse_declaration(scope, of_entry));
      lexer_.accept(",");
    }
    return parameters;
  }

  const Symbol* parse_declaration(Scope& scope, bool of_entry = false) {
    if (!is_one_of({".reg", ".global", ".const", ".shared", ".local", ".param"}))
      lexer_.refuse("a declaration");
    const std::string_view space = lexer_.next();
    Symbol symbol{space == ".reg" ? Symbol::registers : Symbol::variable};
    i64 align = 1;
    bool is_pointer = false;  // what follows .ptr describes the memory that it points to
    while (lexer_.peek().starts_with('.')) {
      if (const auto type = find_type(lexer_.peek().substr(1))) {
        symbol.type = *type;
        lexer_.next();
      } else if (lexer_.accept(".align")) {
        const auto bytes = static_cast<i64>(lexer_.number());
        if (!is_pointer) align = bytes;
      } else if (lexer_.accept(".ptr") || (is_pointer && lexer_.accept(".global"))) {
        is_pointer = true;
      } else {
        lexer_.refuse("a type");
      }
    }
    if (symbol.kind == Symbol::registers) return parse_register_names(scope, symbol);

    const std::string_view name = lexer_.next();
    symbol.bytes = symbol.type.total_bits() / 8;
    align = std::max(align, static_cast<i64>(symbol.bytes));
    while (lexer_.accept("[")) {
      symbol.bytes *= lexer_.peek() == "]" ? 0 : lexer_.number();
      lexer_.expect("]");
    }
    if (lexer_.accept("=")) {
      // "generic(name)" is another variable's address, which is an error only if the variable is used.
      lexer_.accept("generic");
      Operand value = parse_operand();
      symbol.initializer = value.kind == Operand::group ? value.items : std::vector{value};
    }
    place(symbol, space, align, of_entry);
    return &(scope.symbols[name] = symbol);
  }

  const Symbol* parse_register_names(Scope& scope, const Symbol& symbol) {
    while (true) {
      const Symbol& declared = scope.symbols[lexer_.next()] = symbol;
      if (lexer_.accept("<")) {
        lexer_.number();
        lexer_.expect(">");
      }
      if (!lexer_.accept(",")) return &declared;
    }
  }

  void place(Symbol& variable, std::string_view space, i64 align, bool of_entry) {
    const auto append = [&](Space to, u64& end) {
      variable.space = to;
      variable.offset = round_up(static_cast<i64>(end), align);
      end = variable.offset + variable.bytes;
    };
    if (space == ".global" || space == ".const") {
      variable.space = Space::global;
    } else if (space == ".shared" && variable.bytes == 0) {
      variable.space = Space::shared;
      dynamic_shared_align_ = std::max(dynamic_shared_align_, align);
    } else if (space == ".shared") {
      append(Space::shared, shared_bytes_);
    } else if (of_entry) {
      append(Space::param, param_bytes_);
    } else {
      append(Space::local, module_.local_bytes);
    }
  }

  void parse_block(Scope& scope, const Function& function) {
    while (!lexer_.accept("}")) {
      if (lexer_.accept("{")) {
        parse_block(module_.scopes.emplace_back(Scope{&scope}), function);
      } else if (lexer_.peek() == ".loc") {
        lexer_.skip_line();
      } else if (lexer_.accept(".pragma")) {
        parse_operands(";");
      } else if (lexer_.peek().starts_with('.')) {
        parse_declaration(scope);
        lexer_.expect(";");
      } else {
        parse_statement(scope, function);
      }
    }
  }

  void parse_statement(Scope& scope, const Function& function) {
    const char* start = lexer_.peek().data();
    Statement statement{lexer_.line(), {}, &scope, &function};
    if (lexer_.accept("@")) statement.guard = parse_operand();
    statement.opcode = lexer_.next();
    if (lexer_.accept(":")) {
      Symbol label{.kind = Symbol::label, .statement = static_cast<int>(module_.statements.size())};
      if (lexer_.accept(".branchtargets")) label.initializer = parse_operands(";");
      scope.symbols[statement.opcode] = label;
      return;
    }
    statement.operands = parse_operands(";");
    const std::string_view rest(start, lexer_.peek().data());
    statement.text = rest.substr(0, rest.find(';'));
    module_.statements.push_back(std::move(statement));
  }

  std::vector<Operand> parse_operands(std::string_view closing) {
    std::vector<Operand> operands;
    if (lexer_.accept(closing)) return operands;
    do {
      operands.push_back(parse_operand());
    } while (lexer_.accept(","));
    lexer_.expect(closing);
    return operands;
  }

  Operand parse_operand() {
    if (lexer_.accept("{")) return {.kind = Operand::group, .items = parse_operands("}")};
    if (lexer_.accept("(")) return {.kind = Operand::group, .items = parse_operands(")")};
    if (lexer_.accept("[")) {
      Operand address{.kind = Operand::address, .items = parse_operands("]")};
      address.offset = std::exchange(address.items.at(0).offset, 0);
      return address;
    }
    Operand operand;
    operand.negated = lexer_.accept("!") || lexer_.accept("-");
    if (lexer_.peek().empty()) lexer_.refuse("an operand");
    operand.text = lexer_.next();
    if (is_digit(operand.text[0])) operand.kind = Operand::number;
    if (lexer_.accept("+")) {
      const i64 sign = lexer_.accept("-") ? -1 : 1;
      operand.offset = sign * static_cast<i64>(lexer_.number());
    }
    if (lexer_.accept("|")) return {.kind = Operand::group, .items = {operand, parse_operand()}};
    return operand;
  }

  Module& module_;
  Lexer lexer_;
  u64 shared_bytes_ = first_shared_byte, param_bytes_ = 0;
  i64 dynamic_shared_align_ = 1;
};

}  // namespace

u64 literal_bits(const Operand& number, const Type& type) {
  const std::string text(number.text);
  const int form = text.size() > 2 && text[0] == '0' ? std::tolower(text[1]) : 0;
  const double sign = number.negated ? -1 : 1;
  if (form == 'f' || form == 'd') {
    const u64 bits = std::strtoull(text.c_str() + 2, nullptr, 16);
    const Type written = type_named(form == 'f' ? "f32" : "f64");
    if (written.bits == type.total_bits() && !number.negated) return bits;
    return type.encode(sign * written.decode(bits));
  }
  if (text.find('.') != std::string::npos) return type.encode(sign * std::strtod(text.c_str(), nullptr));
  const u64 magnitude = std::strtoull(text.c_str(), nullptr, 0);
  return number.negated ? -magnitude : magnitude;
}

const Symbol* Scope::find(std::string_view name) const {
  if (const auto exact = symbols.find(name); exact != symbols.end()) return &exact->second;
  const auto family = symbols.find(name.substr(0, name.find_last_not_of("0123456789") + 1));
  if (family != symbols.end() && family->second.kind == Symbol::registers) return &family->second;
  return parent != nullptr ? parent->find(name) : nullptr;
}

Module::Module(std::string file, std::string contents) : path(std::move(file)), text(std::move(contents)) {
  Parser(*this).parse_module();
}

}  // namespace kiln::sim
