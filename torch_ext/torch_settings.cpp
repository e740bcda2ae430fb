// TorchAllocator's side of PYTORCH_ALLOC_CONF, and of the same settings made at run time.
// PyTorch's own flag for expandable_segments is False until someone sets it, so it cannot tell that
// a library needs plain memory. The text that was set can.
#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/util/env.h>

#include <iostream>

#include "torch_allocator.h"

namespace tessalloc::torch_ext {
namespace {

using CommonConfig = c10::CachingAllocator::AcceleratorAllocatorConfig;

// PyTorch's parser asserts that a `backend` in the text is the name of the current allocator.
class Parsing {
 public:
  Parsing() { now = true; }
  ~Parsing() { now = false; }
  Parsing(const Parsing&) = delete;
  Parsing& operator=(const Parsing&) = delete;

  static inline thread_local bool now = false;
};

std::optional<bool> expandable_in(const std::string& text) {
  const c10::CachingAllocator::ConfigTokenizer words(text);
  std::optional<bool> found;
  for (size_t i = 0; i + 2 < words.size(); ++i) {
    if (words[i] == "expandable_segments") found = words[i + 2] != "False";
  }
  return found;
}

std::optional<bool> expandable_in_environment() {
  for (const char* name : {"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"}) {
    if (const auto text = c10::utils::get_env(name)) return expandable_in(*text);
  }
  return std::nullopt;
}

}  // namespace

std::string TorchAllocator::name() { return Parsing::now ? replaced_->name() : "tessalloc"; }

// This takes the place of the CUDA hook, which only calls parseArgs.
void TorchAllocator::watch_settings() {
  const auto on_set = [this](const std::string& text) {
    if (const std::optional<bool> on = expandable_in(text)) {
      const std::lock_guard lock(mutex_);
      last_switched_ = on;
    }
    apply_settings();
    const Parsing parsing;
    caching::CUDAAllocatorConfig::instance().parseArgs(text);
  };
  CommonConfig::registerDeviceConfigParserHook(on_set, {});
}

// Not before CUDA starts, since a script may set the variables after importing torch.
void TorchAllocator::read_settings() {
  {
    const Parsing parsing;
    caching::CUDAAllocatorConfig::instance();
  }
  maps_graphs_ = expandable_in_environment() == true;
  plain_.find_memory_saver();
  apply_settings();
  if (maps_ && !expandable_segments() && expandable_in_environment() == false) {
    std::cerr << "tessalloc: the environment sets expandable_segments:False, so memory is plain "
                 "and is not defragmented\n";
  }
}

void TorchAllocator::apply_settings() {
  const bool switched_off = maps_ && !expandable_segments();
  plain_.want_always(switched_off);
  routes_.divert_all(switched_off || plain_.has_memory_saver());
}

bool TorchAllocator::expandable_segments() {
  const std::string last_set = CommonConfig::last_allocator_settings();  // perhaps before install()
  const std::lock_guard lock(mutex_);
  if (!last_switched_) last_switched_ = expandable_in(last_set);
  if (!last_switched_) last_switched_ = expandable_in_environment().value_or(true);
  return maps_ && *last_switched_;
}

std::string TorchAllocator::settings_text() {
  std::string text = CommonConfig::last_allocator_settings();
  if (!maps_ || expandable_in(text)) return text;
  text.erase(text.find_last_not_of(", \t\n") + 1);
  if (!text.empty()) text += ',';
  return text + "expandable_segments:" + (expandable_segments() ? "True" : "False");
}

}  // namespace tessalloc::torch_ext
