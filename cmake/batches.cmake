# Compiles a target's sources in batches, each as one translation unit. Most of a file's time goes to headers
# and templates that its neighbours use too, so this is about three times as quick as compiling them apart.
#
# CMake's own unity build needs private names to be unique. Here a file joins only a batch none of whose private
# names it mentions, and all headers come first, so that every name means what it means in the file alone.
string(COMPARE EQUAL "${CMAKE_BUILD_TYPE}" Release is_release)
option(KILN_BATCH "Compile sources in batches: a quicker first build, and slower ones after an edit" ${is_release})

# The names that CODE keeps to itself. clang-format starts each declaration of a namespace in the first column.
function(kiln_private_names code result)
  string(REGEX MATCHALL "\n(static|const|constexpr|using|struct|class|enum|namespace [a-z]+ =) [^\n]*" lines "${code}")
  string(REGEX MATCHALL "\nnamespace {\n[^@]*" blocks "${code}")
  string(REGEX MATCHALL "\n[A-Za-z][^\n]*" unnamed "${blocks}")
  list(APPEND lines ${unnamed})
  list(FILTER lines EXCLUDE REGEX "^\n(using namespace|namespace {|template|static_assert|[A-Z_]+\\()")
  # Without template arguments, parameters, bases, bodies and values, a name is the last word before a comma.
  list(TRANSFORM lines REPLACE "<[^=]*> |\\(.*|\n" " ")
  list(TRANSFORM lines REPLACE " : .*| ?{.*" "")
  list(TRANSFORM lines REPLACE " = [^,]*" "")
  # A member that is defined outside its class is not private.
  list(FILTER lines EXCLUDE REGEX "^ (const .*|struct [A-Za-z]+)::[A-Za-z0-9_]+ *$")
  string(REGEX MATCHALL "[A-Za-z_][A-Za-z0-9_]* *[,;]" names "${lines};")
  string(REGEX MATCHALL "\nenum [A-Z][^}]*" enumerators "${code}")
  string(REGEX MATCHALL "[A-Za-z_][A-Za-z0-9_]*" names "${names} ${enumerators}")
  set(${result} ${names} PARENT_SCOPE)
endfunction()

function(kiln_write_batches target)
  get_target_property(sources ${target} SOURCES)
  set(units "")
  set(batches "")
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
    file(READ ${source} code)
    get_source_file_property(definitions ${source} COMPILE_DEFINITIONS)
    # Its macros would reach the others.
    if(definitions OR code MATCHES "\n#(define|if|pragma)")
      list(APPEND units ${source})
      continue()
    endif()
    string(REGEX MATCHALL "\n#include [^ \n]+" includes "${code}")
    # "@" marks the end of an unnamed namespace. Comments, strings and what CMake's lists trip over are dropped.
    string(REGEX REPLACE "[][;@]|\\\\." " " code "${code}")
    string(REPLACE "\n}  // namespace\n" "\n@\n" code "${code}")
    string(REGEX REPLACE "'\"'|\"[^\"\n]*\"|//[^\n]*" "" code "${code}")

    set(home "")
    foreach(batch IN LISTS batches)
      list(JOIN names_${batch} "|" taken)
      if(NOT taken OR NOT code MATCHES "[^.>:A-Za-z0-9_](${taken})[^A-Za-z0-9_]")
        set(home ${batch})
        break()
      endif()
    endforeach()
    if(NOT home)
      list(LENGTH batches count)
      set(home batch_${count})
      list(APPEND batches ${home})
    endif()
    kiln_private_names("${code}" names)
    list(APPEND names_${home} ${names})
    list(APPEND headers_${home} ${includes})
    list(APPEND members_${home} "\n#include \"${source}\"")
  endforeach()

  foreach(batch IN LISTS batches)
    list(REMOVE_DUPLICATES headers_${batch})
    string(JOIN "" text ${headers_${batch}} ${members_${batch}} "\n")
    set(unit ${PROJECT_BINARY_DIR}/batches/${target}/${batch}.cpp)
    file(CONFIGURE OUTPUT ${unit} CONTENT "${text}" @ONLY)
    list(APPEND units ${unit})
  endforeach()
  set_property(TARGET ${target} PROPERTY SOURCES ${units})
endfunction()

# kiln_batch(TARGET) takes effect at the end of the folder, when the sources have their properties.
function(kiln_batch target)
  if(KILN_BATCH)
    cmake_language(EVAL CODE "cmake_language(DEFER CALL kiln_write_batches ${target})")
  endif()
endfunction()
