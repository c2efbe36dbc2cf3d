// A source file has one language in a CMake folder, so the emulated build includes this one.
#include "python/native/publish.cu"  // NOLINT(bugprone-suspicious-include)
