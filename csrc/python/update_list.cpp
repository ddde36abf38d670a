// From an optimizer's groups and state to a TensorList of gradients with their parameters. No
// pointer is kept between steps: gradients move at each one, and users replace state and `.data`.
#include <pybind11/stl.h>

#include "python/inspector.h"
#include "python/lookahead.h"
#include "python/request.h"

namespace fastclip {
namespace {

py::handle field(py::handle tuple, int index) {
  if (!PyTuple_Check(tuple.ptr()) || PyTuple_GET_SIZE(tuple.ptr()) <= index) {
    throw py::type_error("expected one of the tuples of fastclip._rules");
  }
  return PyTuple_GET_ITEM(tuple.ptr(), index);
}

// Python's Rule, in fastclip/_rules/rule.py.
struct Declaration {
  struct Slot {
    py::handle key, needs;
    bool squares;
  };

  py::handle rule;  // It is never released, and owns the keys.
  py::handle options;
  Slot slots[kMaxSlots];
  int code, slot_count;
  bool needs_step;

  static const Declaration& of(py::handle rule) {
    static Declaration known[Rules::kCount];
    for (const Declaration& each : known) {
      if (each.rule.is(rule)) return each;
    }
    const auto name = field(rule, 0).cast<std::string>();
    const int code = std::find(Rules::kNames, std::end(Rules::kNames), name) - Rules::kNames;
    const int count = py::len(field(rule, 2));
    if (code == Rules::kCount || count > kMaxSlots) throw py::value_error("no kernel for " + name);
    Declaration read{rule, field(rule, 1), {}, code, count, field(rule, 3).ptr() == Py_True};
    for (int i = 0; i < count; ++i) {
      const py::handle slot = field(field(rule, 2), i);
      read.slots[i] = {field(slot, 0), field(slot, 2), field(slot, 1).ptr() == Py_True};
    }
    rule.inc_ref();
    return known[code] = read;
  }
};

// Python's Storage, in fastclip/_rules/storage.py.
struct Storage {
  static constexpr int64_t kCodedFrom = 4096;

  bool master_weights, codes, as_torch;

  static Storage of(py::handle tuple) {
    return {field(tuple, 0).ptr() == Py_True, !field(tuple, 1).is_none(),
            field(tuple, 2).ptr() == Py_True};
  }

  // A piece after the first may be short.
  Form form_of(const Run& weight, const Options& options, int64_t offset) const {
    if (as_torch || weight.dtype == DType::float64) return Form::plain;
    if (codes && options.slots && (weight.numel >= kCodedFrom || offset)) return Form::coded;
    if (weight.dtype == DType::float32) return Form::plain;
    return master_weights ? Form::master : Form::remainder;
  }
};

struct Keys {
  py::handle params = interned("params"), step = interned("step"),
             master_weight = interned("master_weight"), remainder = interned("weight_remainder"),
             scales = interned("block_scales");
};

const Keys& keys() {
  static const Keys all;
  return all;
}

// A borrowed reference. None if `key` is missing, or if `dict` is not a dictionary.
py::handle item(py::handle dict, py::handle key) {
  if (!PyDict_Check(dict.ptr())) return Py_None;
  PyObject* value = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (!value && PyErr_Occurred()) throw py::error_already_set();
  return value ? value : Py_None;
}

py::object owned(py::handle object) { return py::reinterpret_borrow<py::object>(object); }

// Python's Row, in fastclip/_rules/method.py.
struct Row {
  py::handle group, weight, grad, state;
  uint32_t place;
  int64_t offset;
};

class Builder {
 public:
  Builder(py::handle method, size_t room, bool unscales)
      : rule_(Declaration::of(field(method, 0))),
        storage_(Storage::of(field(method, 1))),
        room_(room),
        unscales_(unscales) {}

  std::vector<TensorList> lists;

  // The list that took the parameter, or null if the kernels cannot.
  TensorList* add(const Row& row) {
    const auto w = inspector_.run_of(row.weight), g = inspector_.run_of(row.grad);
    if (!w || !g || !alike(w->view, g->view)) return nullptr;
    if ((!row.group.is(group_) || row.offset != offset_) && !read(row)) return nullptr;
    const Form form = storage_.form_of(*w, options_, row.offset);
    if (g->dtype != w->dtype && (form == Form::plain || g->dtype != DType::float32)) return nullptr;

    TensorList& list = list_on(w->view.device, lists, room_);
    if (list.updates.parameters.empty()) {
      list.updates.parameters.reserve(room_), list.updates.rule = rule_.code;
      list.kept.reserve(room_ * (rule_.slot_count + 1));
    }
    Parameter own{w->view.data, nullptr, {}, nullptr, nullptr, w->dtype, form, 0, row.place};
    if (!find_state(row.state, *w, own, list)) return nullptr;

    // float16 has no room for small gradients without their scale.
    const bool unscales = unscales_ && g->dtype != DType::float16;
    list.add(row.grad, {g->view.data, unscales ? g->view.data : nullptr, g->numel, g->dtype,
                        std::max(g->dtype, DType::float32)});
    list.destinations.append(row.weight);
    if (unscales) list.destinations.append(row.grad);
    Updates& updates = list.updates;
    if (&list != last_list_ || updates.groups.empty()) {
      const bool on_gpu = list.device.device_type != kDLCPU;
      const py::object lr = owned(item(row.group, field(rule_.options, 0)));
      options_.lr = scalar_of(lr, on_gpu ? &list : nullptr, list.kept);
      updates.groups.push_back(options_);
      last_list_ = &list;
    }
    own.group = static_cast<uint32_t>(updates.groups.size() - 1);
    updates.parameters.push_back(own);
    return &list;
  }

 private:
  static bool alike(const DLTensor& a, const DLTensor& b) {
    return same_device(a.device, b.device) && same_layout(a, b);
  }

  // False unless all that the form needs is there, in its dtype and laid out as the weight is.
  bool find_state(py::handle state, const Run& weight, Parameter& own, TensorList& list) const {
    constexpr DLDataType kFloat{kDLFloat, 32, 1}, kSigned{kDLInt, 8, 1}, kUnsigned{kDLUInt, 8, 1};
    constexpr int64_t kLikeTheWeight = -1;
    bool fits = true;
    int found = 0;
    const auto data = [&](py::handle value, DLDataType dtype, int64_t numel) -> void* {
      const auto view = fits ? Inspector::exported(value) : std::nullopt;
      fits = view && view->dtype.code == dtype.code && view->dtype.bits == dtype.bits &&
             same_device(view->device, list.device) &&
             (numel == kLikeTheWeight ? same_layout(*view, weight.view)
                                      : view->ndim < 2 && dense_numel(*view) == numel) &&
             is_usable(view->data, numel == kLikeTheWeight ? weight.numel : numel, dtype.bits / 8);
      if (!fits) return nullptr;
      list.kept.push_back(owned(value)), ++found;
      return view->data;
    };

    const bool coded = own.form == Form::coded, random = own.form >= Form::remainder;
    const DLDataType wide = own.form == Form::plain    ? weight.view.dtype
                            : own.form == Form::master ? kFloat
                                                       : dlpack_dtype(DType::bfloat16);
    for (int i = 0; i < rule_.slot_count; ++i) {
      if (!(options_.slots >> i & 1)) continue;
      const DLDataType dtype = !coded ? wide : rule_.slots[i].squares ? kUnsigned : kSigned;
      own.slots[i] = data(item(state, rule_.slots[i].key), dtype, kLikeTheWeight);
    }
    if (own.form == Form::master) {
      own.extra = data(item(state, keys().master_weight), kFloat, kLikeTheWeight);
    } else if (random && item_size(own.dtype) == 2) {
      own.extra = data(item(state, keys().remainder), kSigned, kLikeTheWeight);
    }
    if (coded) {
      const int64_t count = (weight.numel + kBlock - 1) / kBlock * rule_.slot_count;
      own.scales = static_cast<uint8_t*>(data(item(state, keys().scales), kUnsigned, count));
    }
    const py::handle steps = item(state, keys().step);
    if (rule_.needs_step || random || !steps.is_none()) {
      own.steps = static_cast<float*>(data(steps, kFloat, 1));
    }
    // After model.float(), what the 16-bit weight needed must go.
    const bool has_more = PyDict_Check(state.ptr()) && PyDict_GET_SIZE(state.ptr()) > found;
    if (has_more && item_size(own.dtype) > 2) {
      fits &=
          item(state, keys().master_weight).is_none() && item(state, keys().remainder).is_none();
    }
    return fits;
  }

  // False for None, and for options that only a GPU knows, besides `lr`.
  bool read(const Row& row) {
    bool known = true;
    const auto number = [&](py::handle value) -> double {
      if (PyFloat_CheckExact(value.ptr())) return PyFloat_AS_DOUBLE(value.ptr());
      if (PyBool_Check(value.ptr())) return value.ptr() == Py_True;
      known &= !value.is_none();
      known &= !PyObject_TypeCheck(value.ptr(), torch.tensor) || value.attr("is_cpu").cast<bool>();
      return known ? static_cast<double>(py::float_(owned(value))) : 0;
    };
    const auto option = [&](int i) { return owned(item(row.group, field(rule_.options, i))); };
    Options options;
    options.weight_decay = number(option(1)), options.maximize = number(option(2)) != 0;
    options.first_pair = static_cast<uint32_t>(row.offset / 2);
    int count = 0;
    const auto put = [&](py::handle value) {
      if (count++ < kMaxOwnOptions) options.own[count - 1] = number(value);
    };
    for (int i = 3; i < PyTuple_GET_SIZE(rule_.options.ptr()); ++i) {
      const py::object value = option(i);
      const bool single =
          PyFloat_Check(value.ptr()) || !PySequence_Check(value.ptr()) || py::len_hint(value) != 2;
      if (single) put(value);
      for (int j = 0; j < 2 && !single; ++j) put(checked(PySequence_GetItem(value.ptr(), j)));
    }
    if (count != Rules::kOptions[rule_.code]) {
      throw py::value_error("a group's `betas` must be a pair, and each other option one number");
    }
    for (int i = 0; i < rule_.slot_count; ++i) {
      const py::handle needs = rule_.slots[i].needs;
      options.slots |= (needs.is_none() || number(item(row.group, needs)) != 0) << i;
    }
    if (!known) return false;
    options_ = options, group_ = row.group, offset_ = row.offset, last_list_ = nullptr;
    return true;
  }

  const Declaration rule_;
  Storage storage_;
  size_t room_;
  bool unscales_;
  Inspector inspector_{{/*complex=*/false, /*signs=*/true}};
  py::handle group_;
  int64_t offset_ = 0;
  Options options_;
  const TensorList* last_list_ = nullptr;  // The one whose last group is `group_`.
};

// A tensor's hash is a Python function. State is mostly made in the parameters' order, so the
// dictionary's next item is tried first.
class States {
 public:
  explicit States(py::handle dict) : dict_(dict) {}

  py::object of(py::handle parameter) {
    PyObject *key, *value;
    const bool found = PyDict_Next(dict_.ptr(), &position_, &key, &value) && key == parameter.ptr();
    return owned(found ? value : item(dict_, parameter));
  }

  // The next item's value, or null.
  PyObject* next() {
    PyObject* value = nullptr;
    return PyDict_Next(dict_.ptr(), &position_, nullptr, &value) ? value : nullptr;
  }

 private:
  py::handle dict_;
  Py_ssize_t position_ = 0;
};

constexpr int kWindow = 16;

// Asks for the next few parameters and their state, a level of pointers at a time.
void look_ahead(py::handle parameters, Py_ssize_t first, States states) {
  PyObject *dicts[kWindow], *tensors[kWindow * 8];
  int dict_count = 0, count = 0;
  for (; count < kWindow && first + count < PyList_GET_SIZE(parameters.ptr()); ++count) {
    ask_for(tensors[count] = PyList_GET_ITEM(parameters.ptr(), first + count));
    if (PyObject* state = states.next()) ask_for(dicts[dict_count++] = state);
  }
  for (int i = 0; i < dict_count; ++i) {
    if (PyDict_Check(dicts[i])) ask_for(reinterpret_cast<PyDictObject*>(dicts[i])->ma_keys, 2);
  }
  for (int i = 0; i < dict_count; ++i) {
    PyObject* value;
    for (Py_ssize_t at = 0; count < kWindow * 8 && PyDict_Next(dicts[i], &at, nullptr, &value);) {
      ask_for(tensors[count++] = value);
    }
  }
  for (int i = 0; i < count; ++i) ask_for_inside(tensors[i]);
}

// The whole step as one list, if the kernels of one device take it all as it stands; else None.
py::object direct_updates(py::handle groups, py::handle state, py::handle method, bool unscales) {
  if (!PyList_Check(groups.ptr()) || !PyDict_Check(state.ptr()) || !kernels_allowed()) {
    return py::none();
  }
  Builder builder(method, PyDict_GET_SIZE(state.ptr()), unscales);
  States states(state);
  uint32_t place = 0;
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(groups.ptr()); ++i) {
    const py::object group = owned(PyList_GET_ITEM(groups.ptr(), i));
    const py::object parameters = owned(item(group, keys().params));
    if (!PyList_Check(parameters.ptr())) return py::none();
    for (Py_ssize_t j = 0; j < PyList_GET_SIZE(parameters.ptr()); ++j, ++place) {
      if (j % kWindow == 0) look_ahead(parameters, j, states);
      const py::object weight = owned(PyList_GET_ITEM(parameters.ptr(), j));
      if (!is_plain(weight)) return py::none();
      const py::object grad = get(torch.grad, weight);
      if (!grad.is_none() && !builder.add({group, weight, grad, states.of(weight), place, 0})) {
        return py::none();
      }
    }
  }
  if (builder.lists.size() != 1 || builder.lists[0].overlaps()) return py::none();
  return py::cast(std::move(builder.lists[0]));
}

// `rows` has Python's Rows. Returns (one TensorList a device, the rows that no kernel takes).
py::tuple split_updates(const py::list& rows, py::handle method) {
  const bool allowed = kernels_allowed();
  Builder builder(method, rows.size(), /*unscales=*/false);
  py::list rest;
  for (size_t i = 0; i < rows.size(); ++i) {
    const py::object tuple = rows[i];
    const Row row{field(tuple, 0),
                  field(tuple, 1),
                  field(tuple, 2),
                  field(tuple, 3),
                  field(tuple, 4).cast<uint32_t>(),
                  field(tuple, 5).cast<int64_t>()};
    TensorList* list = allowed ? builder.add(row) : nullptr;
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
    return direct_updates(args[0], args[1], args[2], args[3] == Py_True);
  });
  m.def("split_updates", &split_updates);
}

}  // namespace fastclip
