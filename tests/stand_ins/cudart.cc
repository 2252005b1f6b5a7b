// A stand-in for the CUDA runtime, which only knows its version.
extern "C" int cudaRuntimeGetVersion(int* version) { return *version = STAND_IN_VERSION, 0; }
