# Writes embedded.cpp: the text of HEADERS, which lie under ROOT, and a digest of the files that
# the file DIGEST_INPUTS lists, relative to ROOT.
set(entries "")
foreach(path IN LISTS HEADERS)
  file(READ ${path} text)
  # As #include lines name it.
  file(RELATIVE_PATH header ${ROOT} ${path})
  string(REGEX REPLACE "^kernel_src/" "" header ${header})
  string(APPEND entries "      {\"${header}\", R\"kiln_header(${text})kiln_header\"},\n")
endforeach()

set(digests "")
file(STRINGS ${DIGEST_INPUTS} inputs)
foreach(path IN LISTS inputs)
  file(SHA256 ${ROOT}/${path} digest)
  string(APPEND digests ${digest})
endforeach()
string(SHA256 digest "${digests}")
string(SUBSTRING ${digest} 0 32 digest)

file(WRITE embedded.cpp "#include \"kernel_src/embedded.h\"

std::span<const kiln::EmbeddedHeader> kiln::embedded_headers() {
  static constexpr EmbeddedHeader headers[] = {
${entries}  };
  return headers;
}

std::string_view kiln::build_digest() { return \"${digest}\"; }
")
