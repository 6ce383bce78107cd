// The part of _heap.py that is too slow through ctypes.
#include <Python.h>

#include <cstdlib>

namespace {

// Replaces the small freed chunks that glibc caches for the calling thread. Those do not merge with their
// neighbours, so each keeps two holes apart. With another allocator it only allocates and frees.
PyObject* flush_thread_cache(PyObject*, PyObject*) {
    constexpr size_t kSizes = 64, kCachedOfEach = 7, kSmallestBytes = 24, kStepBytes = 16;
    // Volatile, or the compiler would remove every call.
    void* volatile cached[kSizes][kCachedOfEach];
    void* volatile fillers[kSizes][kCachedOfEach];
    const auto take = [](auto& chunks) {
        for (size_t size = 0; size < kSizes; ++size) {
            for (auto& chunk : chunks[size]) chunk = std::malloc(kSmallestBytes + size * kStepBytes);
        }
    };
    const auto give_back = [](auto& chunks) {
        for (auto& of_one_size : chunks) {
            for (void* chunk : of_one_size) std::free(chunk);
        }
    };

    take(cached);
    // A large request merges what waits in the fast bins, so that it cannot serve as a filler.
    void* volatile large = std::malloc(4096);
    std::free(large);
    take(fillers);
    give_back(fillers);
    give_back(cached);  // The cache is full again, so these pass it by.
    Py_RETURN_NONE;
}

PyMethodDef methods[] = {{"flush_thread_cache", flush_thread_cache, METH_NOARGS, nullptr}, {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_malloc", nullptr, 0, methods, {}, {}, {}, {}};

}  // namespace

PyMODINIT_FUNC PyInit__malloc() { return PyModuleDef_Init(&definition); }
