#include "python/request.h"

#include "python/inspector.h"

namespace fastclip {
namespace {

// The positions in Python's tuple.
enum Field {
  kOrder,
  kScale,
  kClipValue,
  kMaxNorm,
  kSkipAbove,
  kFoundInf,
  kTotalNorm,
  kSkips,
  kWrites,
  kFields
};

double number_of(py::handle value) {
  const double number = PyFloat_AsDouble(value.ptr());
  if (number == -1 && PyErr_Occurred()) throw py::error_already_set();
  return number;
}

bool is_tensor(py::handle value) { return PyObject_TypeCheck(value.ptr(), torch.tensor); }

// A contiguous vector of 64-bit numbers. Any other is a fault in fastclip's Python.
DLTensor vector_of(py::handle tensor, DLDevice device, uint8_t code, int64_t shortest) {
  if (is_plain(tensor)) {
    const DLTensor view = view_of(tensor);
    if (same_device(view.device, device) && view.dtype.code == code && view.dtype.bits == 64 &&
        view.ndim == 1 && view.shape[0] >= shortest && dense_numel(view) && view.data) {
      return view;
    }
  }
  throw py::value_error("a norm, a history or a count is not where the kernels need it");
}

// The `state` of a Resident.
DLTensor state_of(py::handle owner, DLDevice device, uint8_t code, int64_t shortest, Kept& kept) {
  static const py::handle name = interned("state");
  const py::object state = owner.attr(name);
  kept.push_back(state);
  return vector_of(state, device, code, shortest);
}

Threshold threshold_of(py::handle history, DLDevice device, Kept& kept) {
  static const py::handle name = interned("settings");
  const py::tuple settings = history.attr(name);
  const auto setting = [&](int i) { return number_of(settings[i]); };
  Threshold threshold;
  threshold.is_zscore = setting(0) != 0;
  if (threshold.is_zscore) {
    threshold.zscore = {setting(1), setting(2), setting(3), setting(4)};
  } else {
    threshold.percentile = {setting(1), setting(2), setting(3), setting(4)};
  }
  const int64_t shortest =
      threshold.is_zscore ? ZScore::kSeeds + static_cast<int64_t>(threshold.zscore.warmup) : 1;
  const DLTensor state = state_of(history, device, kDLFloat, shortest, kept);
  threshold.history = static_cast<double*>(state.data), threshold.length = state.shape[0];
  return threshold;
}

}  // namespace

Order order_of(double order) {
  if (order == 2) return Order::l2;
  if (order == 1) return Order::l1;
  if (order == kInfinity) return Order::inf;
  throw py::value_error("the kernels take the orders 1, 2 and inf");
}

Scalar scalar_of(py::handle value, const TensorList* gpu, Kept& kept) {
  if (!gpu || !is_tensor(value)) return {number_of(value)};
  // The tests' emulated GPU has the host's memory.
  const bool on_host = value.attr("is_cpu").ptr() == Py_True;
  if (on_host && gpu->device.device_type != kDLCPU) return {number_of(value)};

  // Among the gradients, some blocks would read it after others had scaled it.
  const auto readable = [&](const DLTensor& view) {
    return same_device(view.device, gpu->device) && view.data &&
           !gpu->writes_to(reinterpret_cast<uintptr_t>(view.data));
  };
  if (const auto run = Inspector({/*complex=*/false, /*signs=*/true}).run_of(value)) {
    if (run->numel != 1) throw py::value_error("expected a tensor of one element");
    if (readable(run->view)) {
      kept.push_back(py::reinterpret_borrow<py::object>(value));
      return {0, run->view.data, run->dtype};
    }
  } else if (is_plain(value)) {
    const DLTensor view = view_of(value);
    if (view.dtype.code == kDLBool && readable(view)) {
      kept.push_back(py::reinterpret_borrow<py::object>(value));
      return {0, view.data, {}, /*is_bool=*/true};
    }
  }
  // Between two GPUs, the copy makes each one's stream wait for the other's, but not the host.
  const py::object copy = gpu->sources[0].attr("new_empty")(
      py::tuple(), py::arg("dtype") = py::module_::import("torch").attr("float64"));
  copy.attr("copy_")(value.attr("detach")().attr("reshape")(py::tuple()));
  kept.push_back(copy);
  return {0, view_of(copy).data, DType::float64};
}

const Norms* norms_in(py::handle tensor, DLDevice device) {
  return static_cast<const Norms*>(vector_of(tensor, device, kDLFloat, 2).data);
}

Call::Call(py::handle tuple, const TensorList* gpu) {
  if (!PyTuple_Check(tuple.ptr()) || PyTuple_GET_SIZE(tuple.ptr()) != kFields) {
    throw py::type_error("expected a Request");
  }
  const DLDevice device = gpu ? gpu->device : DLDevice{kDLCPU, 0};
  const auto field = [&](Field i) { return py::handle(PyTuple_GET_ITEM(tuple.ptr(), i)); };
  const auto read = [&](Field i, Scalar& scalar, Threshold* threshold = nullptr) {
    const py::handle value = field(i);
    if (value.is_none()) return;
    if (threshold && !PyNumber_Check(value.ptr())) {
      *threshold = threshold_of(value, device, kept);
    } else {
      scalar = scalar_of(value, gpu, kept);
    }
  };
  request.order = order_of(number_of(field(kOrder)));
  request.clip_value = number_of(field(kClipValue));
  read(kScale, request.scale);
  read(kMaxNorm, request.max_norm, &thresholds.max_norm);
  read(kSkipAbove, request.skip_above, &thresholds.skip_above);
  read(kFoundInf, request.found_inf);
  read(kTotalNorm, request.total_norm);
  if (is_plain(field(kTotalNorm))) {
    request.wide = field(kTotalNorm).attr("itemsize").cast<int>() == 8;
  }
  if (!field(kSkips).is_none()) {
    request.skips = static_cast<Skips*>(state_of(field(kSkips), device, kDLInt, 4, kept).data);
  }
  writes = field(kWrites).ptr() == Py_True;
}

}  // namespace fastclip
