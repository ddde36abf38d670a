// The `cuda` back end's entry points. fastclip/_backends/batch.py says what each one means.
#include <algorithm>
#include <memory>
#include <string>

#include "cuda/gpu.h"
#include "cuda_build.h"
#include "python/gathered.h"
#include "python/request.h"
#include "python/sparse.h"
#include "python/torch_state.h"

namespace fastclip {
namespace {

// Scratch memory from torch's allocator. That hands freed memory only to later work on the same
// stream, or to the graph being captured, so it may be freed as soon as the kernels are queued.
class Workspace {
 public:
  Workspace(DLDevice device, size_t bytes) {
    auto size = static_cast<int64_t>(bytes);
    DLTensor prototype{nullptr, device, 1, {kDLUInt, 8, 1}, &size, nullptr, 0};
    std::string error;
    const auto keep = [](void* to, const char*, const char* message) {
      *static_cast<std::string*>(to) = message;
    };
    if (exchange_api().managed_tensor_allocator(&prototype, &tensor_, &error, keep) == 0) return;
    const bool full = error.find("out of memory") != std::string::npos;
    if (!full) throw std::runtime_error(error);
    py::set_error(py::module_::import("torch").attr("OutOfMemoryError"), error.c_str());
    throw py::error_already_set();
  }
  Workspace(const Workspace&) = delete;
  ~Workspace() { tensor_->deleter(tensor_); }

  void* data() const {
    return static_cast<char*>(tensor_->dl_tensor.data) + tensor_->dl_tensor.byte_offset;
  }

 private:
  DLManagedTensorVersioned* tensor_ = nullptr;
};

class Kernels {
 public:
  // The tests pass, as `opener`, the address of an emulated build's fastclip_open_gpu.
  Kernels(py::object device, uintptr_t opener) : device_(std::move(device)) {
    const py::object index = device_.attr("index");
    index_ = index.is_none() ? 0 : index.cast<int>();
    const auto open = opener ? reinterpret_cast<decltype(&cuda::fastclip_open_gpu)>(opener)
                             : cuda::fastclip_open_gpu;
    gpu_.reset(open(index_));
    const auto module = py::module_::import("torch");
    empty_ = module.attr("empty");
    const char* const names[] = {"float16", "bfloat16", "float32", "float64"};
    for (int i = 0; i < kDTypes; ++i) dtypes_[i] = module.attr(names[i]);
    bool_ = module.attr("bool");
    // torch's argument parser finds interned names the soonest.
    const py::object intern = py::module_::import("sys").attr("intern");
    keywords_ = py::make_tuple(intern("dtype"), intern("device"));
  }

  py::object reduce(const TensorList& list, py::handle tuple) const {
    Call call(tuple, &list);
    call.request.skips = nullptr, call.thresholds = {}, call.writes = false;
    cuda::Results results;
    py::object norms = empty(py::make_tuple(2), dtype(DType::float64), results.norms);
    launch(list, call, results);
    return norms;
  }

  py::object stats(const TensorList& list) const {
    const size_t count = list.entries.size();
    cuda::TensorStats* data;
    py::object rows = empty(py::make_tuple(count, sizeof(cuda::TensorStats) / sizeof(double)),
                            dtype(DType::float64), data);
    const Workspace workspace(list.device, gpu_->stats_workspace_bytes(count));
    queue(list, [&](void* stream) { gpu_->stats(list.entries, data, workspace.data(), stream); });
    return rows;
  }

  void transform(const TensorList& list, py::handle tuple) const {
    const Call call(tuple, &list);
    std::optional<Workspace> workspace;
    if (list.updates.any()) workspace.emplace(list.device, gpu_->workspace_bytes(list.updates));
    list.mark_written();
    queue(list, [&](void* stream) {
      gpu_->transform(list.entries, list.updates, call.request,
                      workspace ? workspace->data() : nullptr, stream);
    });
  }

  py::object clip(const TensorList& list, double order, py::handle max_norm) const {
    Call call;
    call.request.order = order_of(order);
    call.request.max_norm = scalar_of(max_norm, &list, call.kept);
    call.writes = call.request.max_norm.value != kInfinity;
    cuda::Results results;
    results.dtype = list.norm_dtype;
    py::object norm = empty(py::tuple(), dtype(results.dtype), results.total_norm);
    launch(list, call, results);
    return norm;
  }

  py::tuple decide(const TensorList& list, py::handle tuple, py::handle tensor, bool wide) const {
    Call call(tuple, &list);
    call.request.wide = wide, call.request.guard = true;
    const Norms* norms = norms_in(tensor, list.device);
    cuda::Results results;
    py::tuple report = report_into(results, wide);
    queue(list, [&](void* stream) {
      gpu_->decide(norms, call.request, call.thresholds, results, stream);
    });
    return report;
  }

  py::tuple run(const TensorList& list, py::handle tuple) const {
    Call call(tuple, &list);
    call.request.guard = true;
    cuda::Results results;
    py::tuple report = report_into(results, list.wide());
    launch(list, call, results);
    return report;
  }

  py::tuple join_ranks(const TensorList& list, py::handle grid, bool asserts) const {
    const Gathered gathered(list, grid);
    ranks::Row* joined;
    float* norm;
    const py::tuple shape =
        py::make_tuple(gathered.grid.rows + 1, sizeof(ranks::Row) / sizeof(double));
    py::tuple results = py::make_tuple(empty(shape, dtype(DType::float64), joined),
                                       empty(py::tuple(), dtype(DType::float32), norm));
    queue(list, [&](void* stream) {
      gpu_->join_ranks(gathered.tables, gathered.grid, joined, norm, asserts, stream);
    });
    return results;
  }

  void sum_runs(const TensorList& list, py::tuple tuple, py::handle distinct) const {
    const Runs runs = runs_of(list, tuple, distinct);
    const Workspace workspace(list.device, runs.workspace_bytes());
    queue(list, [&](void* stream) { gpu_->sum_runs(runs, workspace.data(), stream); });
  }

  void transform_rows(const TensorList& list, py::handle request, py::tuple tuple) const {
    const Call call(request, &list);
    const SparseRows rows = sparse_rows_of(list, tuple);
    list.mark_written();
    queue(list, [&](void* stream) { gpu_->update_rows(list.updates, rows, call.request, stream); });
  }

 private:
  py::handle dtype(DType code) const { return dtypes_[static_cast<int>(code)]; }

  // Results come from torch.empty. One imported through DLPack would not own its memory as torch
  // sees it: record_stream would ignore it, and torch.compile's graph pools would refuse it.
  template <class T>
  py::object empty(py::handle shape, py::handle dtype, T*& data) const {
    PyObject* const arguments[] = {shape.ptr(), dtype.ptr(), device_.ptr()};
    py::object tensor = checked(PyObject_Vectorcall(empty_.ptr(), arguments, 1, keywords_.ptr()));
    data = static_cast<T*>(view_of(tensor).data);
    return tensor;
  }

  // The arguments of batch.py's Packed.
  py::tuple report_into(cuda::Results& results, bool wide) const {
    results.dtype = wide ? DType::float64 : DType::float32;
    char* norms;
    py::tuple report = py::make_tuple(
        empty(five_, dtype(results.dtype), norms), empty(two_, bool_, results.found_inf),
        wide ? empty(py::tuple(), dtype(DType::float32), results.found_inf_float) : py::none());
    if (!wide) results.found_inf_float = reinterpret_cast<float*>(norms) + 4;
    const size_t size = wide ? sizeof(double) : sizeof(float);
    results.raw_norm = norms, results.total_norm = norms + size;
    results.max_norm = norms + 2 * size, results.final_norm = norms + 3 * size;
    results.skipped = results.found_inf + 1;
    return report;
  }

  void launch(const TensorList& list, Call& call, const cuda::Results& results) const {
    call.request.wide = list.wide();
    const Workspace workspace(list.device, gpu_->workspace_bytes(list.updates));
    if (call.writes) list.mark_written();
    queue(list, [&](void* stream) {
      gpu_->run(list.entries, list.updates, call.request, call.thresholds, results, call.writes,
                workspace.data(), stream);
    });
  }

  // Calls launch(stream) with this GPU current, and torch's current stream on it.
  template <class Launch>
  void queue(const TensorList& list, Launch launch) const {
    if (list.device.device_id != index_) throw py::value_error("the tensors are on another GPU");
    void* stream = nullptr;
    if (exchange_api().current_work_stream(list.device.device_type, index_, &stream) != 0) {
      throw py::error_already_set();
    }
    const auto run = [&] {
      py::gil_scoped_release released;  // A launch waits when the stream's queue is full.
      launch(stream);
    };
    if (gpu_->is_current()) return run();

    // Every CUDA runtime in a process follows the driver's current context, so torch's guard moves
    // this one too. Going back by cudaSetDevice would create a context on a GPU nobody has used.
    const py::object guard = py::module_::import("torch").attr("cuda").attr("device")(index_);
    const auto leave = [&] { guard.attr("__exit__")(py::none(), py::none(), py::none()); };
    guard.attr("__enter__")();
    try {
      if (!gpu_->is_current()) throw std::runtime_error("torch did not make the GPU current");
      run();
    } catch (...) {
      leave();
      throw;
    }
    leave();
  }

  py::object device_, empty_, keywords_, dtypes_[kDTypes], bool_;
  py::int_ two_ = 2, five_ = 5;
  int index_;
  std::unique_ptr<cuda::Gpu> gpu_;
};

}  // namespace

#ifndef FASTCLIP_WITH_CUDA
cuda::Gpu* cuda::fastclip_open_gpu(int) { throw std::runtime_error(kCudaProblem); }
#endif

void bind_cuda(py::module_& parent) {
  py::module_ m = parent.def_submodule("cuda");
  m.attr("archs") = kCudaArchs;
  m.attr("toolkit") = kCudaToolkit;
  m.attr("problem") = kCudaProblem;
  py::class_<Kernels>(m, "Kernels")
      .def(py::init<py::object, uintptr_t>(), py::arg("device"), py::arg("opener") = 0)
      .def("reduce", &Kernels::reduce)
      .def("stats", &Kernels::stats)
      .def("transform", &Kernels::transform)
      .def("clip", &Kernels::clip)
      .def("decide", &Kernels::decide, py::arg("tensors"), py::arg("request"), py::arg("norms"),
           py::arg("wide"))
      .def("join_ranks", &Kernels::join_ranks)
      .def("sum_runs", &Kernels::sum_runs)
      .def("transform_rows", &Kernels::transform_rows)
      .def("run", &Kernels::run);
}

}  // namespace fastclip
