#include "python/dlpack_bridge.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <new>
#include <string>

#include "cpu/parallel.h"

static_assert(DLPACK_MAJOR_VERSION == 1 && DLPACK_MINOR_VERSION >= 3, "needs DLPack 1.3 or later");

namespace fastclip {
namespace {

const DLPackExchangeAPI* api = nullptr;

[[noreturn]] void refuse_torch(const std::string& missing) {
  throw py::import_error("fastclip needs torch 2.11 or later: this torch has no " + missing);
}

void find_exchange_api(const py::module_& torch) {
  const py::object capsule =
      py::getattr(torch.attr("Tensor"), "__dlpack_c_exchange_api__", py::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api"))
    refuse_torch("DLPack exchange table");
  auto* header = static_cast<DLPackExchangeAPIHeader*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  api = reinterpret_cast<const DLPackExchangeAPI*>(header);
  if (!api || !api->dltensor_from_py_object_no_sync)
    refuse_torch("DLPack exchange table of version 1");
}

void find_thread_pool(const py::module_& torch) {
  // A lookup in torch's extension module also searches libtorch_cpu, wherever that was installed.
  const py::bytes path =
      py::module_::import("os").attr("fsencode")(torch.attr("_C").attr("__file__"));
  void* library = dlopen(std::string(path).c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!library) refuse_torch("loaded torch._C library");
  ThreadPool pool;
  pool.parallel_for =
      reinterpret_cast<decltype(pool.parallel_for)>(dlsym(library, "torch_parallel_for"));
  pool.get_num_threads =
      reinterpret_cast<decltype(pool.get_num_threads)>(dlsym(library, "torch_get_num_threads"));
  if (!pool.parallel_for || !pool.get_num_threads) refuse_torch("torch_parallel_for");
  set_thread_pool(pool);
}

// A view of a tensor with no storage, such as torch's lazy zeros, exports its offset from null.
// Real memory mostly lies above any such offset, and is spared the question.
bool lacks_memory(py::handle tensor, const DLTensor& view, uintptr_t address) {
  constexpr uintptr_t kAboveAnyOffset = uintptr_t{1} << 46;
  return address < kAboveAnyOffset &&
         address == tensor.attr("storage_offset")().cast<uintptr_t>() * (view.dtype.bits / 8);
}

// One allocation: this header, then the elements.
struct alignas(16) OwnedTensor {
  DLManagedTensorVersioned managed;
  int64_t shape[2];
  int64_t strides[2];
};

}  // namespace

void connect_to_torch() {
  const auto torch = py::module_::import("torch");
  find_exchange_api(torch);
  find_thread_pool(torch);
}

const DLPackExchangeAPI& exchange_api() { return *api; }

DLTensor view_of(py::handle tensor) {
  DLTensor view;
  if (api->dltensor_from_py_object_no_sync(tensor.ptr(), &view) != 0) throw py::error_already_set();
  const uintptr_t address = reinterpret_cast<uintptr_t>(view.data) + view.byte_offset;
  view.data = lacks_memory(tensor, view, address) ? nullptr : reinterpret_cast<void*>(address);
  view.byte_offset = 0;
  return view;
}

DLDataType dlpack_dtype(DType dtype) {
  const uint8_t code = dtype == DType::bfloat16 ? kDLBfloat : kDLFloat;
  return {code, static_cast<uint8_t>(8 * item_size(dtype)), 1};
}

py::object new_cpu_tensor(std::initializer_list<int64_t> shape, DLDataType dtype, void** data) {
  int64_t bytes = dtype.bits / 8;
  for (int64_t size : shape) bytes *= size;
  void* memory = std::malloc(sizeof(OwnedTensor) + bytes);
  if (!memory) throw std::bad_alloc();
  auto* owned = new (memory) OwnedTensor{};
  const auto ndim = static_cast<int32_t>(shape.size());
  std::copy(shape.begin(), shape.end(), owned->shape);
  owned->strides[0] = ndim == 2 ? owned->shape[1] : 1;
  owned->strides[1] = 1;
  *data = owned + 1;
  owned->managed.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
  owned->managed.deleter = [](DLManagedTensorVersioned* self) { std::free(self); };
  owned->managed.dl_tensor = {*data, {kDLCPU, 0}, ndim, dtype, owned->shape, owned->strides, 0};

  void* tensor = nullptr;  // The call takes the allocation over.
  if (api->managed_tensor_to_py_object_no_sync(&owned->managed, &tensor) != 0) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(static_cast<PyObject*>(tensor));
}

}  // namespace fastclip
