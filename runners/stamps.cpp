// Reads many objects' state into one bytes object. stamps.py says what for.

#include <Python.h>
#include <c10/core/TensorImpl.h>

#include <typeinfo>
#include <vector>

namespace {

using Words = std::vector<int64_t>;

// The start of torch's THPVariable, whose header takes too long to compile. stamps.py checks it.
struct Tensor {
    PyObject_HEAD
    c10::TensorImpl *impl;
};

int64_t word(const void *pointer) { return reinterpret_cast<intptr_t>(pointer); }

PyObject *packed(const Words &words) {
    return PyBytes_FromStringAndSize(reinterpret_cast<const char *>(words.data()), 8 * words.size());
}

PyObject *unreadable() {
    PyErr_Clear();
    Py_RETURN_NONE;
}

PyTypeObject *tensor_type;

bool add_tensor(Words &words, PyObject *object) {
    if (!PyObject_TypeCheck(object, tensor_type)) return false;
    const c10::TensorImpl *impl = reinterpret_cast<Tensor *>(object)->impl;
    if (!impl || impl->is_python_dispatch()) return false;
    // A plain tensor has no storage if it is a weight that a saved model left out.
    static const c10::DataPtr none;
    if (!impl->has_storage() && typeid(*impl) != typeid(c10::TensorImpl)) return false;
    // The context changes when memory becomes copy-on-write, which keeps its address.
    const c10::DataPtr &memory = impl->has_storage() ? impl->unsafe_storage().data_ptr() : none;
    const auto sizes = impl->sizes(), strides = impl->strides();
    const size_t start = words.size();
    words.resize(start + 6 + 2 * sizes.size());
    int64_t *next = &words[start];
    *next++ = word(Py_TYPE(object));
    *next++ = word(memory.get());
    *next++ = word(memory.get_context());
    *next++ = impl->storage_offset();
    *next++ = impl->key_set().raw_repr();
    *next++ = sizes.size() << 32 | uint8_t(impl->dtype().toScalarType()) << 16 |
              uint8_t(memory.device().index()) << 8 | impl->requires_grad();
    for (size_t i = 0; i < sizes.size(); i++) {
        *next++ = sizes[i];
        *next++ = strides[i];
    }
    return true;
}

#if PY_VERSION_HEX < 0x030C0000
bool add_version(Words &words, PyObject *dict) {
    words.push_back(reinterpret_cast<PyDictObject *>(dict)->ma_version_tag);
    return true;
}
#else
// From 3.12 a dictionary has no version to rely on. One count of changes stands for them all.
int64_t changes;

int count_change(PyDict_WatchEvent, PyObject *, PyObject *, PyObject *) {
    changes++;
    return 0;
}

bool add_version(Words &words, PyObject *dict) {
    static const int watcher = PyDict_AddWatcher(count_change);
    words.push_back(word(dict));
    words.push_back(changes);
    return watcher >= 0 && PyDict_Watch(watcher, dict) == 0;
}
#endif

}  // namespace

// Takes the class of tensors, and returns the TensorImpl of one of them.
extern "C" void *tq_start(PyObject *type, PyObject *tensor) {
    tensor_type = reinterpret_cast<PyTypeObject *>(type);
    return reinterpret_cast<Tensor *>(tensor)->impl;
}

// torch binds this for Python in its CUDA builds alone.
extern "C" void tq_release_storage(PyObject *tensor, const char *why) {
    c10::TensorImpl *impl = reinterpret_cast<Tensor *>(tensor)->impl;
    impl->release_storage_and_set_meta_custom_data_ptr_error_msg_(std::string(why));
}

extern "C" PyObject *tq_tensors(PyObject *tensors) try {
    if (!PyTuple_Check(tensors)) return unreadable();
    Words words;
    words.reserve(10 * PyTuple_GET_SIZE(tensors));
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tensors); i++)
        if (!add_tensor(words, PyTuple_GET_ITEM(tensors, i))) return unreadable();
    return packed(words);
} catch (...) {
    return unreadable();
}

// Takes the four tuples of stamps.Objects.
extern "C" PyObject *tq_objects(PyObject *groups) try {
    PyObject *typed = PyTuple_GET_ITEM(groups, 0), *owners = PyTuple_GET_ITEM(groups, 1);
    PyObject *dicts = PyTuple_GET_ITEM(groups, 2), *sized = PyTuple_GET_ITEM(groups, 3);
    Words words;
    words.reserve(Py_SIZE(typed) + 2 * (Py_SIZE(owners) + Py_SIZE(dicts)) + Py_SIZE(sized));
    for (Py_ssize_t i = 0; i < Py_SIZE(typed); i++)
        words.push_back(word(Py_TYPE(PyTuple_GET_ITEM(typed, i))));
    for (Py_ssize_t i = 0; i < Py_SIZE(owners); i++) {
        PyObject *dict = PyObject_GenericGetDict(PyTuple_GET_ITEM(owners, i), nullptr);
        const bool added = dict && PyDict_Check(dict) && add_version(words, dict);
        Py_XDECREF(dict);
        if (!added) return unreadable();
    }
    for (Py_ssize_t i = 0; i < Py_SIZE(dicts); i++)
        if (!add_version(words, PyTuple_GET_ITEM(dicts, i))) return unreadable();
    for (Py_ssize_t i = 0; i < Py_SIZE(sized); i++)
        words.push_back(PyDict_GET_SIZE(PyTuple_GET_ITEM(sized, i)));
    return packed(words);
} catch (...) {
    return unreadable();
}
