#include "insight/trace_file.h"

#include <filesystem>
#include <optional>
#include <stdexcept>

#include "os/this_process.h"
#include "support/warning.h"

namespace tessalloc {
namespace {

std::string rank_in_environment() {
  for (const std::string name :
       {"RANK", "PADDLE_TRAINER_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"}) {
    const char* value = os::environment_variable(name.c_str());
    const std::string rank = value ? value : "";
    if (rank.empty() || rank.find_first_not_of("0123456789") != std::string::npos) continue;
    // Slurm calls even a lone batch script task 0.
    return rank == "0" && name != "RANK" ? "" : rank;
  }
  return "";
}

std::string with_infix(const std::string& path, const std::string& infix) {
  auto changed = std::filesystem::u8path(path);
  changed.replace_filename(changed.stem().u8string() + '.' + infix +
                           changed.extension().u8string());
  return changed.u8string();
}

// Opens the file if it is empty, or is a finished trace of another run.
std::optional<os::File> claim_for_trace(const std::string& path, uint64_t run) {
  const auto pass_over = [&](const char* why) {
    warn(path + " " + why + ", so it is kept and the trace gets the next number");
    return std::nullopt;
  };
  if (!os::may_open_for_writing(path)) return pass_over("cannot be written");
  os::File file(path);
  const bool in_use = !file.try_lock();
  if (TraceHeader found = {{}}; file.read_at(0, &found, sizeof found) > 0) {
    if (found.magic != TraceHeader().magic) return pass_over("is no recorded trace");
    if (in_use && found.run != run) return pass_over("is being written by another job");
    if (run != 0 && found.run == run) return std::nullopt;
  }
  return in_use ? std::nullopt : std::optional(std::move(file));
}

}  // namespace

TraceFile create_trace_file(const std::string& asked_for, const TraceHeader& header) {
  // Numbering would put a file beside /dev/null.
  if (os::is_special_file(asked_for)) throw std::runtime_error("it is no regular file");
  const std::string rank = rank_in_environment();
  const std::string first = rank.empty() ? asked_for : with_infix(asked_for, "rank" + rank);
  for (size_t number = 1;; ++number) {
    const std::string path = number == 1 ? first : with_infix(first, std::to_string(number));
    if (auto file = claim_for_trace(path, header.run)) {
      file->clear();
      file->write_at(0, &header, sizeof header);
      return {std::move(*file), path};
    }
  }
}

}  // namespace tessalloc
