// A libcuda.so.1 that accepts the loading of kernels, and refuses all else.

namespace {

/// CUDA_ERROR_STUB_LIBRARY
constexpr int kStubLibrary = 34;

int hand_out(void** handle) {
  static int anything = 0;
  *handle = &anything;
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, misc-use-internal-linkage): the driver's names.
extern "C" {

int cuKernelGetFunction(void** function) { return hand_out(function); }
int cuLibraryGetKernel(void** kernel) { return hand_out(kernel); }
int cuLibraryLoadData(void** library) { return hand_out(library); }
int cuModuleGetFunction(void** function) { return hand_out(function); }
int cuModuleLoadData(void** module) { return hand_out(module); }

int cuFuncGetAttribute() { return 0; }
int cuFuncSetAttribute() { return 0; }
int cuKernelGetAttribute() { return 0; }
int cuKernelSetAttribute() { return 0; }
int cuLibraryUnload() { return 0; }
int cuModuleUnload() { return 0; }

// cuDNN looks these up too, and says which if one is missing.
int cuCtxGetCurrent() { return kStubLibrary; }
int cuCtxGetLimit() { return kStubLibrary; }
int cuCtxPopCurrent() { return kStubLibrary; }
int cuCtxPushCurrent() { return kStubLibrary; }
int cuDeviceGet() { return kStubLibrary; }
int cuDeviceGetCount() { return kStubLibrary; }
int cuDriverGetVersion() { return kStubLibrary; }
int cuGetErrorName() { return kStubLibrary; }
int cuGetErrorString() { return kStubLibrary; }
int cuLaunchCooperativeKernel() { return kStubLibrary; }
int cuLaunchKernel() { return kStubLibrary; }
int cuLaunchKernelEx() { return kStubLibrary; }
int cuLibraryLoadFromFile() { return kStubLibrary; }
int cuLinkAddData() { return kStubLibrary; }
int cuLinkComplete() { return kStubLibrary; }
int cuLinkCreate() { return kStubLibrary; }
int cuLinkDestroy() { return kStubLibrary; }
int cuOccupancyMaxPotentialClusterSize() { return kStubLibrary; }
int cuStreamGetCtx() { return kStubLibrary; }
}
// NOLINTEND(readability-identifier-naming, misc-use-internal-linkage)
