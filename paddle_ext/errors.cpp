#include "errors.h"

#include <atomic>
#include <iostream>
#include <string_view>
#include <typeinfo>
#include <utility>

#include "attach.h"

// From Python's stable ABI.
extern "C" {
extern void* PyExc_MemoryError;
extern void* PyExc_RuntimeError;
void PyErr_SetString(void* type, const char* message);
void PyErr_SetObject(void* type, void* value);
void* PyObject_CallFunction(void* function, const char* format, ...);
void Py_DecRef(void* object);
}

namespace tessalloc::paddle_ext {
namespace {

// A Python function from the error's bytes to a fuller text.
std::atomic<void*> rewrite = nullptr;

void raise_memory_error(const char* text) {
  if (!rewrite) return PyErr_SetString(PyExc_MemoryError, text);
  // What it raises, such as a signal's exception, takes the error's place.
  if (void* fuller = PyObject_CallFunction(rewrite, "y", text)) {
    PyErr_SetObject(PyExc_MemoryError, fuller);
    Py_DecRef(fuller);
  }
}

}  // namespace

EXPORTED void tessalloc_paddle_rewrite_errors(void* function) { rewrite = function; }

bool is_bad_alloc(const std::exception& error) {
  return std::string_view(typeid(error).name()) == "N6paddle6memory10allocation8BadAllocE";
}

void explain(std::exception& error, const std::string& explanation) {
  // Its one member is its message, and a string starts with the address of its characters.
  void* member = &error + 1;
  if (*static_cast<const char**>(member) == error.what()) {
    *static_cast<std::string*>(member) = explanation;
  } else {
    std::cerr << "tessalloc: " + explanation + '\n';
  }
}

// Paddle aborts on an exception that this does not know, and 2.4 does not know its own BadAlloc.
REPLACE(THROW_TO_PYTHON, void, throw_to_python, std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const Failure& failure) {
    return PyErr_SetString(PyExc_RuntimeError, failure.what());
  } catch (const std::exception& error) {
    if (is_bad_alloc(error)) return raise_memory_error(error.what());
  }
  paddles_throw_to_python(std::move(thrown));
}

}  // namespace tessalloc::paddle_ext
