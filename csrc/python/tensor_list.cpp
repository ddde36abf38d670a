#include "python/tensor_list.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <string>

#include "overlap.h"
#include "python/inspector.h"
#include "python/request.h"

namespace fastclip {
namespace {

[[noreturn]] void refuse(const std::string& name, size_t index, py::handle item) {
  throw py::type_error("`" + name + "` must hold tensors, but item " + std::to_string(index) +
                       " is of type " + Py_TYPE(item.ptr())->tp_name);
}

// Returns (tensors, whether they and the items are all plain tensors or parameters).
py::tuple collect(const py::list& items, py::handle usage) {
  const bool take_grads = Usage::of(usage).grads;
  py::list tensors;
  bool plain = true;
  const py::object name = checked(PyUnicode_InternFromString("grad"));
  // A subclass's `grad` runs Python code, which may resize the list.
  for (size_t i = 0; i < items.size(); ++i) {
    py::object item = items[i];
    const bool plain_item = is_plain(item);
    plain &= plain_item;
    if (take_grads) {
      py::object grad = plain_item ? get(torch.grad, item) : py::getattr(item, name, py::handle());
      if (!grad) refuse("parameters", i, item);
      item = std::move(grad);
      if (item.is_none()) continue;
    }
    if (!PyObject_TypeCheck(item.ptr(), torch.tensor)) {
      refuse(take_grads ? "parameters" : "tensors", i, item);
    }
    plain &= is_plain(item);
    tensors.append(item);
  }
  return py::make_tuple(tensors, plain);
}

Inspector inspector_for(const Usage& usage) {
  // Only the 2-norm of a complex number is that of its two parts, and a clamp is not defined.
  return Inspector({usage.order == 2 && !usage.clamps, usage.signs});
}

bool can_copy(const Run& from, const Run& to) {
  const auto widens = [](const Run& narrow, const Run& wide) {
    return item_size(narrow.dtype) == 2 && wide.dtype == DType::float32;
  };
  return (widens(from, to) || widens(to, from)) && from.numel == to.numel &&
         same_device(from.view.device, to.view.device) && same_layout(from.view, to.view);
}

void add_entry(TensorList& list, py::handle source, const Run& from, const Run& to, bool widens) {
  const DType into = widens ? std::max(to.dtype, DType::float32) : to.dtype;
  list.add(source, {from.view.data, to.view.data, from.numel, from.dtype, into});
}

// Returns (one TensorList a device, the positions of the tensors that no kernel takes).
py::tuple split(const py::list& tensors, const std::optional<py::list>& outs, py::handle how) {
  if (outs && outs->size() != tensors.size()) throw py::value_error("one output a tensor");
  Usage usage = Usage::of(how);
  usage.signs |= outs.has_value();
  const bool allowed = is_kernel_order(usage.order) && kernels_allowed();
  Inspector inspector = inspector_for(usage);
  std::vector<TensorList> lists;
  py::list rest;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const py::object source = tensors[i], destination = outs ? (*outs)[i] : source;
    const auto from = allowed ? inspector.run_of(source) : std::nullopt;
    const auto to = !from || destination.is(source) ? from : inspector.run_of(destination);
    if (!to || !(destination.is(source) || can_copy(*from, *to))) {
      rest.append(i);
      continue;
    }
    TensorList& list = list_on(from->view.device, lists, tensors.size() - i);
    add_entry(list, source, *from, *to, usage.widens);
    list.positions.push_back(i);
    if (outs) {
      list.destinations.append(destination);
    } else {
      list.destinations = list.sources;
    }
  }
  return py::make_tuple(py::cast(std::move(lists)), rest);
}

// The rest is for the Triton kernels. triton_kernels/table.py describes what they read.
int kind_of(const TensorList& list, size_t i) {
  const Entry& entry = list.entries[i];
  const int source = 4 * static_cast<int>(entry.src_dtype);
  if (!list.updates.any()) return source + static_cast<int>(entry.dst_dtype);
  const Parameter& own = list.updates.parameters[i];
  return 16 * static_cast<int>(own.form) + source + static_cast<int>(own.dtype);
}

// A bit for each kind, and the rule's code or None.
py::tuple kinds_of(const TensorList& list) {
  uint64_t kinds = 0;
  for (size_t i = 0; i < list.entries.size(); ++i) kinds |= uint64_t{1} << kind_of(list, i);
  const Updates& updates = list.updates;
  return py::make_tuple(kinds, updates.any() ? std::optional(updates.rule) : std::nullopt);
}

struct Words {
  std::vector<int64_t> all;

  template <class... Values>
  void add(const Values&... values) {
    (put(values), ...);
  }

  template <class Integer>
  void put(Integer value) {
    all.push_back(static_cast<int64_t>(value));
  }
  template <class T>
  void put(T* address) {
    put(reinterpret_cast<intptr_t>(address));
  }
  void put(double value) { std::memcpy(&all.emplace_back(), &value, sizeof value); }
  void put(const Scalar& scalar) {
    if (!scalar.data) return add(scalar.value, 0);
    add(scalar.is_bool ? kDTypes : static_cast<int>(scalar.dtype), scalar.data);
  }
  void put(const Threshold& threshold) {
    add(threshold.history, threshold.length, threshold.is_zscore);
    if (!threshold.history) return add(0, 0, 0, 0);
    const ZScore& z = threshold.zscore;
    const Percentile& p = threshold.percentile;
    threshold.is_zscore ? add(z.alpha, z.z, z.warmup, z.high) : add(p.q, p.initial, p.low, p.high);
  }
};

// Returns (the words, how many programs share the chunks, how many step counts to copy, what
// the words point into). With no programs, the entries are left out.
py::tuple table_of(const TensorList& list, py::handle tuple, int64_t chunk, int64_t programs) {
  if (chunk < 1 || programs < 0) throw py::value_error("no such grid");
  const Call call(tuple, &list);
  const Request& request = call.request;
  const size_t count = programs ? list.entries.size() : 0;
  const auto divided = [](int64_t a, int64_t b) { return (a + b - 1) / b; };
  std::vector<int64_t> starts(count + 1);
  for (size_t i = 0; i < count; ++i) {
    starts[i + 1] = starts[i] + divided(list.entries[i].numel, chunk);
  }
  const int64_t chunks = std::max<int64_t>(starts.back(), 1);
  const int64_t share = divided(chunks, std::max<int64_t>(programs, 1));
  const size_t slots = std::min(count, list.updates.parameters.size());

  Words words;
  words.all.reserve(64 + 9 * (count + slots));
  words.add(count, slots, share, request.order, request.clip_value, request.skips, request.scale,
            request.found_inf, request.total_norm, request.max_norm, request.skip_above,
            call.thresholds.max_norm, call.thresholds.skip_above);
  for (size_t i = 0; i < count; ++i) {
    const Entry& entry = list.entries[i];
    words.add(entry.src, slots ? list.updates.parameters[i].weight : entry.dst, entry.numel,
              kind_of(list, i));
  }
  words.all.insert(words.all.end(), starts.begin(), starts.end());
  bool counts = false;
  for (size_t i = 0; i < slots; ++i) {
    const Parameter& own = list.updates.parameters[i];
    words.add(own.extra, own.slots[0], own.slots[1], own.slots[2], own.scales, own.steps, own.group,
              own.place, list.entries[i].dst);
    counts |= own.steps != nullptr;
  }
  for (const Options& options : list.updates.groups) {
    words.add(options.lr, options.weight_decay, options.maximize, options.slots,
              options.first_pair);
    for (double number : options.own) words.add(number);
  }
  const py::bytes bytes(reinterpret_cast<const char*>(words.all.data()),
                        words.all.size() * sizeof(int64_t));
  return py::make_tuple(bytes, divided(chunks, share), counts ? slots : 0, call.kept);
}

}  // namespace

Usage Usage::of(py::handle tuple) {
  if (!PyTuple_Check(tuple.ptr()) || PyTuple_GET_SIZE(tuple.ptr()) != 7) {
    throw py::type_error("expected a Usage");
  }
  const auto item = [&](int i) { return py::handle(PyTuple_GET_ITEM(tuple.ptr(), i)); };
  const auto flag = [&](int i) { return item(i).ptr() == Py_True; };
  return {item(0).cast<double>(), flag(1), flag(2), flag(3), flag(4), flag(5), flag(6)};
}

TensorList& list_on(DLDevice device, std::vector<TensorList>& lists, size_t room) {
  for (TensorList& list : lists) {
    if (same_device(list.device, device)) return list;
  }
  TensorList& list = lists.emplace_back();
  list.device = device;
  list.entries.reserve(room);
  return list;
}

std::optional<TensorList> direct_list(py::handle items, const Usage& usage, bool cpu_only) {
  if (!PyList_CheckExact(items.ptr()) || !is_kernel_order(usage.order)) return std::nullopt;
  if (!(cpu_only ? cpu_kernels_allowed() : kernels_allowed())) return std::nullopt;
  Inspector inspector = inspector_for(usage);
  TensorList list;
  list.destinations = list.sources;
  list.entries.reserve(PyList_GET_SIZE(items.ptr()));
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(items.ptr()); ++i) {
    auto tensor = py::reinterpret_borrow<py::object>(PyList_GET_ITEM(items.ptr(), i));
    if (!is_plain(tensor)) return std::nullopt;
    if (usage.grads && (tensor = get(torch.grad, tensor)).is_none()) continue;
    const auto run = inspector.run_of(tensor);
    if (!run) return std::nullopt;
    if (list.entries.empty() && !cpu_only) list.device = run->view.device;
    if (!same_device(list.device, run->view.device)) return std::nullopt;
    add_entry(list, tensor, *run, *run, usage.widens);
  }
  if (list.entries.empty()) return std::nullopt;
  if ((usage.writes || usage.once) && list.overlaps()) return std::nullopt;
  return list;
}

void TensorList::add(py::handle source, const Entry& entry) {
  entries.push_back(entry);
  sources.append(source);
  numel += entry.numel;
  const bool half = entry.dst_dtype == DType::float16;
  norm_dtype = std::max(norm_dtype, half ? DType::float32 : entry.dst_dtype);
  writes_float16 |= half;
}

bool TensorList::overlaps() const {
  std::vector<Span> spans;
  spans.reserve(entries.size() + updates.parameters.size());
  const auto add_span = [&](const void* data, int64_t numel, DType dtype) {
    const auto begin = reinterpret_cast<uintptr_t>(data);
    if (data && numel) spans.emplace_back(begin, begin + numel * item_size(dtype));
  };
  for (size_t i = 0; i < updates.parameters.size(); ++i) {
    add_span(updates.parameters[i].weight, entries[i].numel, updates.parameters[i].dtype);
  }
  for (const Entry& entry : entries) {
    add_span(entry.dst, entry.numel, entry.dst == entry.src ? entry.src_dtype : entry.dst_dtype);
  }
  return any_overlap(std::move(spans));
}

bool TensorList::writes_to(uintptr_t address) const {
  return std::any_of(entries.begin(), entries.end(), [&](const Entry& entry) {
    return address - reinterpret_cast<uintptr_t>(entry.dst) <
           static_cast<uintptr_t>(entry.numel * item_size(entry.dst_dtype));
  });
}

void TensorList::mark_written() const {
  checked(PyObject_CallOneArg(torch.increment_version.ptr(), destinations.ptr()));
}

void bind_tensor_list(py::module_& m) {
  py::class_<TensorList>(m, "TensorList")
      .def_property_readonly("gpu",
                             [](const TensorList& list) {
                               return list.device.device_type == kDLCPU ? -1
                                                                        : list.device.device_id;
                             })
      .def_property_readonly(
          "norm_dtype", [](const TensorList& list) { return static_cast<int>(list.norm_dtype); })
      .def_readonly("numel", &TensorList::numel)
      .def_readonly("positions", &TensorList::positions)
      .def_readonly("sources", &TensorList::sources)
      .def_readonly("destinations", &TensorList::destinations)
      .def_readonly("writes_float16", &TensorList::writes_float16)
      .def("overlaps", &TensorList::overlaps)
      .def("sizes",
           [](const TensorList& list) {
             std::vector<int64_t> sizes;
             for (const Entry& entry : list.entries) sizes.push_back(entry.numel);
             return sizes;
           })
      .def_property_readonly("kinds", &kinds_of)
      .def("table", &table_of)
      .def("mark_written", &TensorList::mark_written);
  m.def("collect", &collect);
  m.def("split", &split);
  def_fast<2>(m, "direct_list", [](PyObject* const* args) {
    auto list = direct_list(args[0], Usage::of(args[1]), /*cpu_only=*/false);
    return list ? py::cast(std::move(*list)) : py::none();
  });
}

}  // namespace fastclip
