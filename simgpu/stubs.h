// Library calls with nothing to simulate. Their further arguments are ignored, which the C calling
// convention allows.
#pragma once

#define SUCCEEDS(name) \
  int name() { return 0; }

#define GIVES_HANDLE(name)  \
  int name(void** out) {    \
    static int placeholder; \
    *out = &placeholder;    \
    return 0;               \
  }
