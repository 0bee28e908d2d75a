// The entry point of every test program.
#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <cstdlib>

int main(int argc, char** argv) {
  // A test's made-up plans must never reach the user's server or recording.
  for (const char* name :
       {"KILN_REMOTE", "KILN_RECORD", "KILN_CACHE_PATH", "KILN_CACHE_SHARED", "KILN_CACHE_MAX_SIZE"}) {
    unsetenv(name);
  }
  return doctest::Context(argc, argv).run();
}
