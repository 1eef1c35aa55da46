// Preloaded in front of libtorch, this makes its CPU device misbehave as a GPU can, by the word in the file $FAULT.
#include <dlfcn.h>

#include <cstdlib>
#include <fstream>
#include <stdexcept>
#include <string>

namespace at {
// Like the real one, it is one pointer, and is returned in memory.
struct Tensor {
    void* handle;
    ~Tensor() {}
};
namespace _ops {
struct isnan {
    static Tensor call(const Tensor& self);
};

Tensor isnan::call(const Tensor& self) {
    std::string fault;
    std::ifstream(std::getenv("FAULT")) >> fault;
    if (fault == "poisoned") throw std::runtime_error("CUDA error: an illegal memory access was encountered");
    if (fault == "full") throw std::runtime_error("CUDA out of memory. Tried to allocate 2.00 MiB");
    // A wrong answer to which values are NaN gives a cast of the right size and the wrong values.
    const char* name = fault == "wrong" ? "_ZN2at4_ops8isfinite4callERKNS_6TensorE" : "_ZN2at4_ops5isnan4callERKNS_6TensorE";
    return reinterpret_cast<Tensor (*)(const Tensor&)>(dlsym(RTLD_NEXT, name))(self);
}
}  // namespace _ops
}  // namespace at
