// The wheel has no Gloo headers. These five declare just enough for ProcessGroupGloo.hpp to compile; the shim
// never makes or touches any of these types.
#pragma once

#include <chrono>

namespace gloo {
struct Context {
  void setTimeout(std::chrono::milliseconds);
};
namespace transport {
class UnboundBuffer;
}
} // namespace gloo
