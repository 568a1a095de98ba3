// No exception may cross into Rust. A function that can throw returns null, or a message to be freed.
#pragma once

#include <c10/util/Exception.h>

#include <cstring>
#include <exception>

template <typename Body> char *guarded(Body &&body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const c10::Error &error) {
    return strdup(error.what_without_backtrace());
  } catch (const std::exception &error) {
    return strdup(error.what());
  } catch (...) {
    return strdup("an unknown C++ exception");
  }
}
