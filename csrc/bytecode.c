// rondel._bytecode: runs Python code, and shows chosen instructions' operands before they execute.
//
// No public interface gives a frame's value stack, so this includes CPython's internal headers,
// which are C. What the instructions mean is in rondel/tracing/purity/bytecode.py.
#define Py_BUILD_CORE_MODULE 1
#include <Python.h>
#include <internal/pycore_frame.h>

#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>

static Py_ssize_t slot_count(PyFrameObject* frame) {
  return frame->f_frame->stackpointer - frame->f_frame->localsplus;
}

static PyObject* slot(PyFrameObject* frame, Py_ssize_t index) {
  const _PyStackRef reference = frame->f_frame->localsplus[index];
  return PyStackRef_IsNullOrInt(reference) ? NULL : PyStackRef_AsPyObjectBorrow(reference);
}
#else
// A frame's slots are its local variables and then its value stack. A slot may be NULL.
// Before an instruction, Python 3.12 and 3.13 give a count of -1.
static Py_ssize_t slot_count(PyFrameObject* frame) { return frame->f_frame->stacktop; }
static PyObject* slot(PyFrameObject* frame, Py_ssize_t index) {
  return frame->f_frame->localsplus[index];
}
#endif

enum { kNewestOperands = 2 };  // that one instruction can push

typedef struct {
  PyObject *guard, *plans, *made;
  PyFrameObject* unwatched;  // until this frame returns, nothing is looked at
  PyObject *code, *plan;     // those of the last event
} Watch;

static PyObject *empty_slot, *name_of_plan, *name_of_old_iterator, *name_of_constructing;
static PyObject *name_of_constructed, *name_of_trace_opcodes;

static int call_guard(Watch* watch, PyObject* method, PyObject* argument) {
  PyObject* result = PyObject_CallMethodOneArg(watch->guard, method, argument);
  Py_XDECREF(result);
  return result ? 0 : -1;
}

static int find_plan(Watch* watch, PyFrameObject* frame) {
  PyObject* code = (PyObject*)PyFrame_GetCode(frame);
  if (code == watch->code) {
    Py_DECREF(code);
    return 0;
  }
  PyObject* key = PyLong_FromVoidPtr(code);
  PyObject* plan = key ? Py_XNewRef(PyDict_GetItem(watch->plans, key)) : NULL;
  if (key && !plan) plan = PyObject_CallMethodOneArg(watch->guard, name_of_plan, code);
  Py_XDECREF(key);
  if (!plan) {
    Py_DECREF(code);
    return -1;
  }
  Py_XSETREF(watch->code, code);
  Py_XSETREF(watch->plan, plan);
  return 0;
}

// An object that only this slot refers to was made by the watched code: nothing else can see it.
// `made` keeps it alive, so that no other object gets its id.
static int note(Watch* watch, PyObject* object, int is_operand) {
  if (!object || PyMethod_Check(object) || PyCFunction_Check(object) || PyTuple_CheckExact(object))
    return 0;
  const int is_new = Py_REFCNT(object) == 1;
  if (!is_new && !(is_operand && PyIter_Check(object))) return 0;
  PyObject* key = PyLong_FromVoidPtr(object);
  if (!key) return -1;
  int status = 0;
  if (is_new)
    status = PyDict_SetItem(watch->made, key, object);
  else if (!PyDict_GetItem(watch->made, key))
    status = call_guard(watch, name_of_old_iterator, object);
  Py_DECREF(key);
  return status;
}

// A signal's handler interrupts the watched code and is no part of it. It is given the frame that
// it interrupts, which the watched code has no way to get.
static int is_interrupted_frame(PyObject* argument) {
  if (argument && PyTuple_CheckExact(argument) && PyTuple_GET_SIZE(argument))
    argument = PyTuple_GET_ITEM(argument, PyTuple_GET_SIZE(argument) - 1);
  return argument && PyFrame_Check(argument);
}

static int on_call(Watch* watch, PyFrameObject* frame) {
  if (find_plan(watch, frame) < 0) return -1;
  int unwatched = watch->plan == Py_None;
  for (Py_ssize_t i = 0; i < slot_count(frame); ++i) {
    unwatched |= is_interrupted_frame(slot(frame, i));
    if (note(watch, slot(frame, i), 0) < 0) return -1;
  }
  if (unwatched) {
    watch->unwatched = frame;
    return 0;
  }
  PyObject* constructing = PyObject_GetAttr(watch->guard, name_of_constructing);
  if (!constructing) return -1;
  PyObject* first = constructing != Py_None && slot_count(frame) ? slot(frame, 0) : NULL;
  Py_DECREF(constructing);
  if (first && PyCell_Check(first)) first = PyCell_GET(first);
  if (first && call_guard(watch, name_of_constructed, first) < 0) return -1;
  if (watch->plan == Py_False) return 0;
#if PY_VERSION_HEX >= \
    0x030D0000  // which turns on a frame's opcode events only if it has a trace function
  Py_XSETREF(frame->f_trace, Py_NewRef(Py_None));
#endif
  return PyObject_SetAttr((PyObject*)frame, name_of_trace_opcodes, Py_True);
}

static int has_id(PyObject* ids, void* object) {
  PyObject* key = PyLong_FromVoidPtr(object);
  const int found = key && PySet_Contains(ids, key) > 0;
  Py_XDECREF(key);
  PyErr_Clear();
  return found;
}

static int on_instruction(Watch* watch, PyFrameObject* frame) {
  if (find_plan(watch, frame) < 0) return -1;
  if (!PyTuple_Check(watch->plan)) return 0;
  const Py_ssize_t unit = PyFrame_GetLasti(frame) / 2;
  const Py_ssize_t locals = ((PyCodeObject*)watch->code)->co_nlocalsplus;
  Py_ssize_t top = slot_count(frame);
  if (top < 0) {
    PyObject* depth = PyList_GetItem(PyTuple_GET_ITEM(watch->plan, 1), unit);
    if (!depth) return -1;
    top = locals + PyLong_AsSsize_t(depth);
  }
  for (Py_ssize_t i = Py_MAX(top - kNewestOperands, locals); i < top; ++i)
    if (note(watch, slot(frame, i), 1) < 0) return -1;

  PyObject* entry = PyList_GetItem(PyTuple_GET_ITEM(watch->plan, 0), unit);
  PyObject *check, *harmless, *detail;
  Py_ssize_t count, variable;
  if (entry == Py_None) return 0;
  if (!entry || !PyArg_ParseTuple(entry, "OOOnn", &check, &harmless, &detail, &count, &variable))
    return -1;
  const Py_ssize_t first = variable < 0 ? top - count : variable;
  if (count < 0 || first < 0 || first + count > top) {
    PyErr_SetString(PyExc_SystemError, "an instruction has fewer operands than expected");
    return -1;
  }
  PyObject* deepest = count ? slot(frame, first) : NULL;
  if (!deepest && count > 1) deepest = slot(frame, first + 1);
  if (deepest && (has_id(harmless, Py_TYPE(deepest)) || has_id(harmless, deepest))) return 0;
  PyObject* arguments = PyTuple_New(2 + count);
  if (!arguments) return -1;
  PyTuple_SET_ITEM(arguments, 0, Py_NewRef(watch->guard));
  PyTuple_SET_ITEM(arguments, 1, Py_NewRef(detail));
  for (Py_ssize_t i = 0; i < count; ++i) {
    PyObject* operand = slot(frame, first + i);
    PyTuple_SET_ITEM(arguments, 2 + i, Py_NewRef(operand ? operand : empty_slot));
  }
  PyObject* result = PyObject_Call(check, arguments, NULL);
  Py_DECREF(arguments);
  Py_XDECREF(result);
  return result ? 0 : -1;
}

// Unlike a function of sys.settrace, it stays on after an error, so an `except` is watched too.
static int on_event(PyObject* capsule, PyFrameObject* frame, int event, PyObject* argument) {
  Watch* watch = PyCapsule_GetPointer(capsule, NULL);
  if (event == PyTrace_CALL) frame->f_trace_lines = 0;
  if (watch->unwatched) {
    if (event == PyTrace_RETURN && frame == watch->unwatched) watch->unwatched = NULL;
    return 0;
  }
  if (event == PyTrace_CALL) return on_call(watch, frame);
  return event == PyTrace_OPCODE ? on_instruction(watch, frame) : 0;
}

static PyObject* run(PyObject* module, PyObject* arguments) {
  PyObject* function;
  Watch watch = {0};
  if (!PyArg_ParseTuple(arguments, "OOO!O!", &function, &watch.guard, &PyDict_Type, &watch.plans,
                        &PyDict_Type, &watch.made))
    return NULL;
#if PY_VERSION_HEX >= 0x030C0000 && PY_VERSION_HEX < 0x030D0000
  // Opcode events start with the trace function, and only if some frame has asked for them.
  PyObject* caller = (PyObject*)PyEval_GetFrame();
  if (PyObject_SetAttr(caller, name_of_trace_opcodes, Py_True) < 0) return NULL;
  if (PyObject_SetAttr(caller, name_of_trace_opcodes, Py_False) < 0) return NULL;
#endif
  PyObject* capsule = PyCapsule_New(&watch, NULL, NULL);
  if (!capsule) return NULL;
  PyThreadState* thread = PyThreadState_Get();
  const Py_tracefunc debugger = thread->c_tracefunc;
  PyObject* debugger_argument = Py_XNewRef(thread->c_traceobj);
  const int collects = PyGC_Disable();  // a collection would run strangers' finalisers

  PyEval_SetTrace(on_event, capsule);
  PyObject* result = PyObject_CallNoArgs(function);
  PyObject *kind, *error, *traceback;
  PyErr_Fetch(&kind, &error, &traceback);
  PyEval_SetTrace(debugger, debugger_argument);

  if (collects) PyGC_Enable();
  Py_XDECREF(debugger_argument);
  Py_DECREF(capsule);
  Py_XDECREF(watch.code);
  Py_XDECREF(watch.plan);
  PyErr_Restore(kind, error, traceback);
  return result;
}

static PyObject* call_unwatched(PyObject* function, PyObject* const* arguments, Py_ssize_t count,
                                PyObject* names) {
  PyThreadState* thread = PyThreadState_Get();
  PyThreadState_EnterTracing(thread);
  PyObject* result = PyObject_Vectorcall(function, arguments, count, names);
  PyThreadState_LeaveTracing(thread);
  return result;
}

static PyObject* unwatched(PyObject* module, PyObject* function) {
  static PyMethodDef wrapper = {"unwatched", (PyCFunction)(void (*)(void))call_unwatched,
                                METH_FASTCALL | METH_KEYWORDS};
  PyObject* wrapped = PyCFunction_New(&wrapper, function);
  PyObject* method = wrapped ? PyInstanceMethod_New(wrapped) : NULL;
  Py_XDECREF(wrapped);
  return method;
}

static PyMethodDef functions[] = {
    {"run", run, METH_VARARGS, NULL},
    {"unwatched", unwatched, METH_O, NULL},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "rondel._bytecode", NULL, -1, functions};

PyMODINIT_FUNC PyInit__bytecode(void) {
  name_of_plan = PyUnicode_InternFromString("plan");
  name_of_old_iterator = PyUnicode_InternFromString("old_iterator");
  name_of_constructing = PyUnicode_InternFromString("constructing");
  name_of_constructed = PyUnicode_InternFromString("constructed");
  name_of_trace_opcodes = PyUnicode_InternFromString("f_trace_opcodes");
  empty_slot = PyObject_CallNoArgs((PyObject*)&PyBaseObject_Type);
  PyObject* module = PyErr_Occurred() ? NULL : PyModule_Create(&definition);
  if (module && PyModule_AddObjectRef(module, "NULL", empty_slot) < 0) Py_CLEAR(module);
  return module;
}
