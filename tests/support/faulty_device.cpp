// Preloaded in front of libtorch, this makes its CPU device misbehave as a GPU can, by the word in the file $FAULT.
#include <dlfcn.h>

#include <cstdlib>
#include <fstream>
#include <stdexcept>
#include <string>

namespace c10 {
enum class ScalarType : signed char {};
}

namespace at {
// Like the real one, it is one pointer, and is returned in memory.
struct Tensor {
    void* handle;
    ~Tensor() {}
};
namespace _ops {
// Every kernel's outputs pass through this on their way back, to be viewed as bytes.
struct view_dtype {
    static Tensor call(const Tensor& self, c10::ScalarType dtype);
};

Tensor view_dtype::call(const Tensor& self, c10::ScalarType dtype) {
    std::string fault;
    std::ifstream(std::getenv("FAULT")) >> fault;
    if (fault == "poisoned") throw std::runtime_error("CUDA error: an illegal memory access was encountered");
    if (fault == "full") throw std::runtime_error("CUDA out of memory. Tried to allocate 2.00 MiB");
    auto view = reinterpret_cast<Tensor (*)(const Tensor&, c10::ScalarType)>(
        dlsym(RTLD_NEXT, "_ZN2at4_ops10view_dtype4callERKNS_6TensorEN3c1010ScalarTypeE"));
    auto negate = reinterpret_cast<Tensor (*)(const Tensor&)>(dlsym(RTLD_NEXT, "_ZN2at4_ops3neg4callERKNS_6TensorE"));
    // Negated bytes are an output of the right size and the wrong values.
    if (fault == "wrong") return negate(view(self, dtype));
    return view(self, dtype);
}
}  // namespace _ops
}  // namespace at
