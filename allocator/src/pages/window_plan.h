#pragma once

#include <vector>

#include "pages/page_table.h"
#include "pages/survey.h"
#include "pages/window_search.h"

namespace tessalloc {

// Which idle page goes to which hole of a window.
struct WindowPlan {
  // The window must need no new pages.
  WindowPlan(const Window& window, const Survey& survey, PageTable& table);

  std::vector<IdlePage> donors;
  std::vector<Place> unmaps;
  std::vector<PageTable::Mapping> maps;
  std::vector<PageTable::Mapping> returns;  // to an alias of theirs, with no driver call
};

}  // namespace tessalloc
