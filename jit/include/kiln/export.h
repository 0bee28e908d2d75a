// Marks the symbols that libkiln.so exports. Usable from C.
#pragma once

#define KILN_API __attribute__((visibility("default")))
// For a private class inside an exported one, which would be exported with it.
#define KILN_HIDDEN __attribute__((visibility("hidden")))
