// From an optimizer's groups and state to a TensorList of gradients with their slots. Nothing is
// kept between steps: gradients move at each one, and users replace state tensors and `.data`.
#include <pybind11/stl.h>

#include "python/inspector.h"
#include "python/request.h"

namespace fastclip {
namespace {

// Python's Method, in fastclip/_rules/method.py.
struct Rule {
  bool adam, master_weights, has_kernels;

  static Rule of(py::handle tuple) {
    const auto fields = py::reinterpret_borrow<py::sequence>(tuple);
    const auto name = py::sequence(fields[0])[0].cast<std::string>();
    const bool master_weights = py::sequence(fields[1])[0].ptr() == Py_True;
    return {name == "adam", master_weights, name == "adam" || name == "sgd"};
  }
};

struct Keys {
  py::handle params = interned("params"), lr = interned("lr"), betas = interned("betas"),
             eps = interned("eps"), weight_decay = interned("weight_decay"),
             amsgrad = interned("amsgrad"), maximize = interned("maximize"),
             decoupled = interned("decoupled_weight_decay"), momentum = interned("momentum"),
             dampening = interned("dampening"), nesterov = interned("nesterov"),
             step = interned("step"), exp_avg = interned("exp_avg"),
             exp_avg_sq = interned("exp_avg_sq"), max_exp_avg_sq = interned("max_exp_avg_sq"),
             momentum_buffer = interned("momentum_buffer"),
             master_weight = interned("master_weight");
};

const Keys& keys() {
  static const Keys all;
  return all;
}

// None if `key` is missing, or if `dict` is not one.
py::object item(py::handle dict, py::handle key) {
  if (!dict || !PyDict_Check(dict.ptr())) return py::none();
  PyObject* value = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (!value && PyErr_Occurred()) throw py::error_already_set();
  return py::reinterpret_borrow<py::object>(value ? value : Py_None);
}

class Builder {
 public:
  Builder(Rule rule, size_t room) : rule_(rule), room_(room) {}

  std::vector<TensorList> lists;

  // The list that took the parameter, or null if the kernels cannot.
  TensorList* add(py::handle group, py::handle weight, py::handle grad, py::handle state) {
    const auto w = signed_.run_of(weight), g = signed_.run_of(grad);
    if (!rule_.has_kernels || !w || !g || !alike(*w, *g)) return nullptr;
    const bool master = rule_.master_weights && item_size(w->dtype) == 2;
    const DType wide = master ? DType::float32 : w->dtype;
    if (g->dtype != w->dtype && g->dtype != wide) return nullptr;
    if (!group.is(group_) && !read(group)) return nullptr;

    TensorList& list = list_on(w->view.device, lists, room_);
    bool fits = true;
    const auto tensor = [&](py::handle key, bool needed) -> void* {
      if (!needed) return nullptr;
      const py::object value = item(state, key);
      const auto run = plain_.run_of(value);
      const bool counts = key.is(keys().step);
      fits &= run &&
              (counts ? run->numel == 1 && same_device(run->view.device, list.device)
                      : alike(*w, *run)) &&
              run->dtype == (counts ? DType::float32 : wide);
      if (!fits) return nullptr;
      list.kept.append(value);
      return run->view.data;
    };
    const bool adam = rule_.adam, momentum = adam || options_.beta1 != 0;
    Slot slot{w->view.data,
              tensor(adam ? keys().exp_avg : keys().momentum_buffer, momentum),
              tensor(keys().exp_avg_sq, adam),
              tensor(keys().max_exp_avg_sq, amsgrad_),
              static_cast<float*>(tensor(keys().master_weight, master)),
              static_cast<float*>(tensor(keys().step, adam || !item(state, keys().step).is_none())),
              w->dtype,
              0};
    if (!fits) return nullptr;

    list.add(grad, {g->view.data, nullptr, g->numel, g->dtype, std::max(g->dtype, DType::float32)});
    list.destinations.append(weight);
    Updates& updates = list.updates;
    if (&list != last_list_ || updates.groups.empty()) {
      const bool on_gpu = list.device.device_type != kDLCPU;
      options_.lr = scalar_of(item(group, keys().lr), on_gpu ? &list : nullptr, list.kept);
      updates.groups.push_back(options_);
      updates.slots.reserve(room_);
      last_list_ = &list;
    }
    slot.group = static_cast<uint32_t>(updates.groups.size() - 1);
    updates.slots.push_back(slot);
    return &list;
  }

 private:
  static bool alike(const Run& a, const Run& b) {
    return same_device(a.view.device, b.view.device) && same_layout(a.view, b.view);
  }

  // False for options that only a GPU knows, besides `lr`.
  bool read(py::handle group) {
    bool known = true;
    const auto number = [&](const py::object& value) {
      known &= !PyObject_TypeCheck(value.ptr(), torch.tensor) || value.attr("is_cpu").cast<bool>();
      return known ? static_cast<double>(py::float_(value)) : 0;
    };
    const auto flag = [&](py::handle key) {
      return static_cast<bool>(py::bool_(item(group, key)));
    };
    Group options;
    options.adam = rule_.adam, options.maximize = flag(keys().maximize);
    options.weight_decay = number(item(group, keys().weight_decay));
    if (rule_.adam) {
      const py::sequence betas = item(group, keys().betas);
      options.beta1 = number(betas[0]), options.beta2 = number(betas[1]);
      options.eps = number(item(group, keys().eps));
      options.decoupled = flag(keys().decoupled);
    } else {
      options.beta1 = number(item(group, keys().momentum));
      options.beta2 = number(item(group, keys().dampening));
      options.nesterov = flag(keys().nesterov);
    }
    if (!known) return false;
    options_ = options, amsgrad_ = rule_.adam && flag(keys().amsgrad);
    group_ = group, last_list_ = nullptr;
    return true;
  }

  Rule rule_;
  size_t room_;
  Inspector signed_{{/*complex=*/false, /*signs=*/true}}, plain_{{}};
  py::handle group_;
  Group options_;
  bool amsgrad_ = false;
  const TensorList* last_list_ = nullptr;  // The one whose last group is `group_`.
};

// A tensor's hash is a Python function. State is mostly made in the parameters' order, so the
// dictionary's next item is tried first.
class States {
 public:
  explicit States(py::handle dict) : dict_(dict) {}

  py::object of(py::handle parameter) {
    PyObject *key, *value;
    Py_ssize_t next = position_;
    if (!PyDict_Next(dict_.ptr(), &next, &key, &value)) return item(dict_, parameter);
    position_ = next;
    return key == parameter.ptr() ? py::reinterpret_borrow<py::object>(value)
                                  : item(dict_, parameter);
  }

 private:
  py::handle dict_;
  Py_ssize_t position_ = 0;
};

// The whole step as one list, if the kernels of one device take it all as it stands; else None.
py::object direct_updates(py::handle groups, py::handle state, Rule rule) {
  if (!PyList_Check(groups.ptr()) || !PyDict_Check(state.ptr()) || !kernels_allowed()) {
    return py::none();
  }
  Builder builder(rule, PyDict_GET_SIZE(state.ptr()));
  States states(state);
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(groups.ptr()); ++i) {
    const auto group = py::reinterpret_borrow<py::object>(PyList_GET_ITEM(groups.ptr(), i));
    const py::object parameters = item(group, keys().params);
    if (!PyList_Check(parameters.ptr())) return py::none();
    for (Py_ssize_t j = 0; j < PyList_GET_SIZE(parameters.ptr()); ++j) {
      const auto weight = py::reinterpret_borrow<py::object>(PyList_GET_ITEM(parameters.ptr(), j));
      if (!is_plain(weight)) return py::none();
      const py::object grad = get(torch.grad, weight);
      if (!grad.is_none() && !builder.add(group, weight, grad, states.of(weight)))
        return py::none();
    }
  }
  if (builder.lists.size() != 1 || builder.lists[0].overlaps()) return py::none();
  return py::cast(std::move(builder.lists[0]));
}

// `rows` has Python's Rows. Returns (one TensorList a device, the rows that no kernel takes).
py::tuple split_updates(const py::list& rows, py::handle rule) {
  const bool allowed = kernels_allowed();
  Builder builder(Rule::of(rule), rows.size());
  py::list rest;
  for (size_t i = 0; i < rows.size(); ++i) {
    const py::tuple row = rows[i];
    TensorList* list = allowed ? builder.add(row[0], row[1], row[2], row[3]) : nullptr;
    list ? list->positions.push_back(i) : rest.append(i);
  }
  py::list lists;
  for (TensorList& list : builder.lists) {
    if (!list.entries.empty()) lists.append(py::cast(std::move(list)));
  }
  return py::make_tuple(lists, rest);
}

}  // namespace

void bind_update_list(py::module_& m) {
  def_fast<4>(m, "direct_updates", [](PyObject* const* args) {
    if (args[3] == Py_True) return py::object(py::none());
    return direct_updates(args[0], args[1], Rule::of(args[2]));
  });
  m.def("split_updates", &split_updates);
}

}  // namespace fastclip
