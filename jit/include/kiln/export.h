// Marks the symbols that libkiln.so exports. Usable from C.
#pragma once

#define KILN_API __attribute__((visibility("default")))
