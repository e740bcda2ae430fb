#pragma once

#include <vector>

#include "backing/page_pool.h"
#include "backing/survey.h"
#include "backing/window_search.h"

namespace tessalloc {

// Which idle page goes to which hole of a window.
struct WindowPlan {
  // The window must need no new pages.
  WindowPlan(const Window& window, const Survey& survey, PagePool& pool);

  std::vector<IdlePage> donors;
  std::vector<Place> unmaps;
  std::vector<PagePool::Mapping> maps;
  std::vector<PagePool::Mapping> returns;  // to an alias of theirs, with no driver call
};

}  // namespace tessalloc
