// The `cpu` back end's entry points. fastclip/_backends/batch.py says what each one means.
#include <pybind11/stl.h>

#include <cstring>
#include <optional>

#include "cpu/clip.h"
#include "cpu/decide.h"
#include "cpu/groups.h"
#include "cpu/units.h"
#include "python/request.h"
#include "python/torch_state.h"

namespace fastclip {
namespace {

// Taking the GIL back can mean waiting out another thread's time slice, so short work keeps it.
constexpr int64_t kReleaseGilFrom = 1 << 18;

std::optional<py::gil_scoped_release> release_gil_for(const TensorList& list) {
  if (list.device.device_type != kDLCPU) throw py::value_error("the cpu kernels need CPU tensors");
  if (list.numel < kReleaseGilFrom) return std::nullopt;
  return std::optional<py::gil_scoped_release>(std::in_place);
}

template <class Work>
auto scheduled(const TensorList& list, Work work) {
  const auto released = release_gil_for(list);
  return work(cpu::Schedule(list.entries));
}

py::object as_tensor(double value, DType dtype) {
  if (dtype == DType::float64) return tensor_of({}, dlpack_dtype(dtype), &value);
  auto narrow = static_cast<float>(value);
  if (dtype == DType::float32) return tensor_of({}, dlpack_dtype(dtype), &narrow);
  narrow = FASTCLIP_KERNELS(transform_kernels).round[static_cast<int>(DType::bfloat16)](value);
  uint32_t bits;
  std::memcpy(&bits, &narrow, sizeof bits);
  const auto upper = static_cast<uint16_t>(bits >> 16);
  return tensor_of({}, dlpack_dtype(DType::bfloat16), &upper);
}

Scaling unscale_and_clamp(const Request& request) {
  return {inverse_scale(request.scale.value), request.clip_value};
}

py::object reduce(const TensorList& list, py::handle tuple) {
  const Request request = Call(tuple).request;
  const Norms norms = scheduled(list, [&](const cpu::Schedule& schedule) {
    return schedule.reduce(request.order, unscale_and_clamp(request));
  });
  return tensor_of({2}, dlpack_dtype(DType::float64), &norms);
}

py::object stats(const TensorList& list) {
  const auto rows = scheduled(list, [](const cpu::Schedule& schedule) { return schedule.stats(); });
  return tensor_of({static_cast<int64_t>(rows.size()), sizeof(Stats) / sizeof(double)},
                   dlpack_dtype(DType::float64), rows.data(), rows.size());
}

void write(const TensorList& list, const cpu::Schedule& schedule, const Verdict& verdict) {
  list.updates.any() ? schedule.update(list.updates, verdict) : schedule.transform(verdict.scaling);
}

void transform(const TensorList& list, const Request& request) {
  const Verdict verdict = cpu::verdict_on(request, request.total_norm.value);
  list.mark_written();
  scheduled(list, [&](const cpu::Schedule& schedule) { write(list, schedule, verdict); });
}

// None, with nothing written, if it would have to write tensors that overlap. Most calls are under
// the limit, and so are spared looking.
py::object clip(const TensorList& list, double order, double max_norm) {
  const Order kind = order_of(order);
  if (max_norm != kInfinity) list.mark_written();
  const auto norm = scheduled(list, [&](const cpu::Schedule& schedule) -> std::optional<double> {
    const double norm = schedule.reduce(kind, {}).raw;
    const Scaling scaling{1, kInfinity, clip_factor(max_norm, norm, list.wide())};
    if (scaling.is_identity()) return norm;
    if (list.overlaps()) return std::nullopt;
    schedule.transform(scaling);
    return norm;
  });
  return norm ? as_tensor(*norm, list.norm_dtype) : py::none();
}

// What a call found. Making tensors of it takes as long as a small network's update, and most
// steps' results are never looked at.
struct Report {
  double raw_norm;
  Verdict verdict;
  bool wide;
  double final_norm = verdict.total_norm * verdict.scaling.factor;
  std::vector<double> group_norms{};

  py::list tensors() const {
    const DType dtype = wide ? DType::float64 : DType::float32;
    py::list all = py::make_tuple(as_tensor(raw_norm, dtype), as_tensor(verdict.total_norm, dtype),
                                  as_tensor(verdict.max_norm, dtype), as_tensor(final_norm, dtype),
                                  tensor_of({}, {kDLBool, 8, 1}, &verdict.found_inf),
                                  tensor_of({}, {kDLBool, 8, 1}, &verdict.skipped),
                                  as_tensor(verdict.found_inf, DType::float32));
    if (group_norms.empty()) return all;
    const auto vector = [&](const auto& numbers) {
      const auto count = static_cast<int64_t>(numbers.size());
      return tensor_of({count}, dlpack_dtype(dtype), numbers.data(), numbers.size());
    };
    all.append(wide ? vector(group_norms)
                    : vector(std::vector<float>(group_norms.begin(), group_norms.end())));
    return all;
  }
};

Report decide(py::handle tuple, py::handle tensor, bool wide) {
  Call call(tuple);
  call.request.wide = wide, call.request.guard = true;
  const Norms norms = *norms_in(tensor, {kDLCPU, 0});
  return {norms.raw, cpu::decide(call.request, call.thresholds, norms), wide};
}

Report run(const TensorList& list, py::handle tuple) {
  Call call(tuple);
  Request& request = call.request;
  request.wide = list.wide(), request.guard = true;
  if (call.writes) list.mark_written();
  return scheduled(list, [&](const cpu::Schedule& schedule) {
    const Norms norms = schedule.reduce(request.order, unscale_and_clamp(request));
    const Verdict verdict = cpu::decide(request, call.thresholds, norms);
    if (call.writes) write(list, schedule, verdict);
    return Report{norms.raw, verdict, request.wide};
  });
}

// `list` is from direct_updates on `groups`, and `limits` is Python's Limits for them.
Report run_groups(const TensorList& list, py::handle tuple, const py::list& groups,
                  const py::list& limits) {
  static const py::handle params = interned("params");
  Call call(tuple);
  call.request.wide = list.wide(), call.request.guard = true;
  std::vector<cpu::GroupLimit> own(groups.size());
  for (size_t i = 0, end = 0; i < own.size(); ++i) {
    own[i].end = end += py::len(groups[i][params]);
    if (!limits[i].is_none()) own[i].max_norm = scalar_of(limits[i], nullptr, call.kept).value;
  }
  list.mark_written();
  const auto released = release_gil_for(list);
  auto found = cpu::step_groups(list.entries, list.updates, own, call.request, call.thresholds);
  return {found.norms.raw, found.verdict, list.wide(), found.final_norm,
          std::move(found.group_norms)};
}

// `pair` lists a weight, then its gradient.
void clip_units(const TensorList& pair, int64_t units, double clip_factor, double eps) {
  const Entry &weight = pair.entries.at(0), &grad = pair.entries.at(1);
  if (units < 1 || weight.numel % units || grad.numel % units) {
    throw py::value_error("the units must divide both tensors");
  }
  const auto released = release_gil_for(pair);
  cpu::clip_units(weight, grad, units, clip_factor, eps);
}

// The whole of an ordinary drop-in's call, in one crossing. Each returns None, having written
// nothing, for any call that is not ordinary.

// NaN unless `object` is a float or an int.
double number_or_nan(PyObject* object) {
  if (PyFloat_Check(object)) return PyFloat_AS_DOUBLE(object);
  int overflow = 1;
  const long value = PyLong_CheckExact(object) ? PyLong_AsLongAndOverflow(object, &overflow) : 0;
  return overflow ? NAN : static_cast<double>(value);
}

py::object direct_clip(py::handle parameters, double order, double max_norm) {
  const Usage usage{order, /*grads=*/true};
  const auto list =
      max_norm >= 0 ? direct_list(parameters, usage, /*cpu_only=*/true) : std::nullopt;
  return list ? clip(*list, order, max_norm) : py::none();
}

py::object direct_clamp(py::handle parameters, double clip_value) {
  // Clamping twice changes nothing, but two threads must not write one byte.
  const Usage usage{2, /*grads=*/true, /*writes=*/true, /*clamps=*/true};
  const auto list =
      clip_value >= 0 ? direct_list(parameters, usage, /*cpu_only=*/true) : std::nullopt;
  if (!list) return py::none();
  Request request;
  request.clip_value = clip_value;
  transform(*list, request);
  return py::bool_(true);
}

}  // namespace

void bind_cpu(py::module_& m) {
  using Args = PyObject* const*;
  def_fast<3>(m, "direct_clip", [](Args args) {
    return direct_clip(args[0], number_or_nan(args[1]), number_or_nan(args[2]));
  });
  def_fast<2>(m, "direct_clamp",
              [](Args args) { return direct_clamp(args[0], number_or_nan(args[1])); });
  def_fast<2>(m, "cpu_run", [](Args args) {
    return py::cast(run(py::cast<const TensorList&>(args[0]), args[1]));
  });
  def_fast<4>(m, "cpu_run_groups", [](Args args) {
    const auto list = [&](int i) { return py::list(py::reinterpret_borrow<py::object>(args[i])); };
    return py::cast(run_groups(py::cast<const TensorList&>(args[0]), args[1], list(2), list(3)));
  });
  py::class_<Report>(m, "CpuReport").def("__iter__", [](const Report& report) {
    return py::iter(report.tensors());
  });
  m.def("cap_isa", [](int cap) { return static_cast<int>(cap_isa(static_cast<Isa>(cap))); });
  m.def("active_isa", [] { return static_cast<int>(active_isa()); });
  m.def("cpu_reduce", &reduce);
  m.def("cpu_stats", &stats);
  m.def("cpu_transform",
        [](const TensorList& list, py::handle tuple) { transform(list, Call(tuple).request); });
  m.def("cpu_clip", &clip);
  m.def("cpu_decide", &decide, py::arg("request"), py::arg("norms"), py::arg("wide"));
  m.def("cpu_clip_units", &clip_units);
}

}  // namespace fastclip
