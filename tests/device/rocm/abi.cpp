/* This file compiles only if gpuio's declarations agree with HIP's own headers. */
#define __HIP_DISABLE_CPP_FUNCTIONS__
#include <hip/hip_runtime_api.h>
#include <hsa/hsa.h>

#include <type_traits>

#include "driver.h"
#include "rocm/hip.h"

/* Plain maps a type of HIP's to the type that gpuio declares for it, which has the same ABI. */
template <typename T, typename = void> struct Plain { using type = T; };
template <typename T> using plain = typename Plain<T>::type;
template <> struct Plain<hipPointerAttribute_t> { using type = HipPointer; };
template <typename T> struct Plain<T *> { using type = plain<T> *; };
template <typename T> struct Plain<T, std::enable_if_t<std::is_enum_v<T>>> {
    static_assert(sizeof(T) == sizeof(int));
    using type = int;
};

template <typename Result, typename... Parameters>
auto plain_function(Result (*)(Parameters...)) -> plain<Result> (*)(plain<Parameters>...);
template <typename Ours, typename Theirs> constexpr bool same = std::is_same_v<Ours, Theirs>;

#define X(name, parameters)                                                                       \
    static_assert(same<decltype(Hip::name), decltype(plain_function(&hip##name))>, #name);
HIP_FUNCTIONS(X)
X(GetErrorName, )
X(ThreadExchangeStreamCaptureMode, )

#define SAME_FIELD(ours, theirs)                                                                  \
    static_assert(offsetof(HipPointer, ours) == offsetof(hipPointerAttribute_t, theirs));         \
    static_assert(same<decltype(HipPointer::ours), plain<decltype(hipPointerAttribute_t::theirs)>>)
static_assert(sizeof(HipPointer) == sizeof(hipPointerAttribute_t));
#if HIP_VERSION_MAJOR < 6
SAME_FIELD(type, memoryType);
#else
SAME_FIELD(type, type);
#endif
SAME_FIELD(device, device);
SAME_FIELD(device_pointer, devicePointer);
SAME_FIELD(host_pointer, hostPointer);
SAME_FIELD(is_managed, isManaged);

#define SAME(ours, theirs) static_assert(long(ours) == long(theirs))
static_assert(HIP_OLDEST_MAJOR <= HIP_VERSION_MAJOR && HIP_VERSION_MAJOR <= HIP_NEWEST_MAJOR);
SAME(HIP_VERSION / HIP_MAJOR_UNIT, HIP_VERSION_MAJOR);
SAME(HIP_VERSION % HIP_MAJOR_UNIT / HIP_MINOR_UNIT, HIP_VERSION_MINOR);
SAME(HIP_HOST_MEMORY(HIP_VERSION_MAJOR), hipMemoryTypeHost);
SAME(HIP_ERROR_NOT_SUPPORTED, hipErrorNotSupported);
SAME(HIP_MEMCPY_DEFAULT, hipMemcpyDefault);
SAME(HIP_CONCURRENT_MANAGED_ACCESS, hipDeviceAttributeConcurrentManagedAccess);
SAME(HSA_VERSION_ATTRIBUTE, HSA_SYSTEM_INFO_VERSION_MAJOR);
SAME(HSA_NOT_INITIALIZED, HSA_STATUS_ERROR_NOT_INITIALIZED);

/* gpuio passes these values of CUDA's to and from HIP unchanged. */
SAME(CUDA_ERROR_INVALID_VALUE, hipErrorInvalidValue);
SAME(CUDA_ERROR_OUT_OF_MEMORY, hipErrorOutOfMemory);
SAME(CUDA_ERROR_INVALID_DEVICE, hipErrorInvalidDevice);
SAME(CUDA_ERROR_NOT_READY, hipErrorNotReady);
SAME(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, hipErrorPeerAccessAlreadyEnabled);
SAME(CUDA_ERROR_CAPTURE_UNSUPPORTED, hipErrorStreamCaptureUnsupported);
SAME(CUDA_ERROR_CAPTURE_WRONG_THREAD, hipErrorStreamCaptureWrongThread);
SAME(CU_CAPTURE_MODE_RELAXED, hipStreamCaptureModeRelaxed);
SAME(0, hipStreamCaptureStatusNone);
SAME(CU_STREAM_NON_BLOCKING, hipStreamNonBlocking);
SAME(CU_EVENT_DISABLE_TIMING, hipEventDisableTiming);
SAME(CU_HOST_REGISTER_PORTABLE, hipHostRegisterPortable);
SAME(CU_HOST_REGISTER_MAPPED, hipHostRegisterMapped);
SAME(CU_MEM_ATTACH_GLOBAL, hipMemAttachGlobal);
SAME(CU_MEM_ADVISE_SET_ACCESSED_BY, hipMemAdviseSetAccessedBy);
SAME(-1, hipCpuDeviceId);
static_assert(long(hipErrorTbd) < FROM_HIP);

int main() { return uintptr_t(hipStreamPerThread) != CU_STREAM_PER_THREAD; }
