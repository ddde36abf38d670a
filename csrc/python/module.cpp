#include "python/bindings.h"
#include "python/dlpack_bridge.h"

PYBIND11_MODULE(_C, m) {
  fastclip::connect_to_torch();
  fastclip::bind_torch_state(m);
  fastclip::bind_tensor_list(m);
  fastclip::bind_update_list(m);
  fastclip::bind_grads(m);
  fastclip::bind_cpu(m);
  fastclip::bind_ranks(m);
  fastclip::bind_sparse(m);
  fastclip::bind_cuda(m);
  fastclip::bind_linalg(m);
}
