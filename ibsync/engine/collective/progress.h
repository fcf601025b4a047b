// Moves one call's data as far as the links allow, and never waits.
//
// Chunks are cut into tiles, and the plan runs once for each tile. Several tiles are under way at
// once, which is the pipeline: a tile is passed on while it is still in the cache.
#pragma once

#include <memory>
#include <stdexcept>

#include "link.h"
#include "plan.h"
#include "reduce.h"

namespace ibsync::collective {

// The first bytes that a call sends on each link that it uses.
struct Header {
  uint32_t call;
  char signature[60];  // What was called, in words; zeros fill the rest.
};
static_assert(sizeof(Header) == 64);

// All of a call but its buffers, made once and used many times.
struct Call {
  std::shared_ptr<const Plan> plan;
  Arithmetic arithmetic;
  size_t chunk_bytes;
  size_t tile_bytes;
  size_t burst;  // Each step runs for this many tiles in a row, which hides a link's latency.
  Header header;
};

struct Mismatch {
  int peer;
  Header theirs;
};

struct BrokenLink {
  int peer;
  std::string cause;
};

class Progress {
 public:
  explicit Progress(std::vector<std::shared_ptr<Link>>& links) : links_(links) {}

  void begin(const Call& call, uint32_t number, Bytes input, std::span<uint8_t> output);
  bool finished() const { return open_queues_ == 0; }
  // Returns whether anything moved. Throws Mismatch or BrokenLink. A header waits for data to
  // travel with, until the call is `stalled`.
  bool advance(bool stalled);
  // The sides of links on which the call waits.
  std::vector<std::pair<int, Direction>> awaited() const;

 private:
  struct Cursor {
    size_t header_bytes;  // Sent or received.
    Header header;
    size_t index;  // In the queue.
    size_t tile;
    size_t offset;  // In the tile.
  };

  const Step* ready_step(const Queue& queue, const Cursor& cursor) const;
  bool is_done(const Cursor& cursor) const;
  bool send(const Queue& queue, Cursor& cursor, bool stalled);
  bool receive(const Queue& queue, Cursor& cursor);
  bool compute(const Queue& queue, Cursor& cursor);
  void moved(const Queue& queue, Cursor& cursor, size_t bytes);
  void retire_tiles();
  size_t bytes_of(size_t tile) const;
  uint8_t* address(const Slot& slot, const Cursor& cursor) const;

  std::vector<std::shared_ptr<Link>>& links_;
  const Call* call_ = nullptr;
  Header header_{};
  uint8_t* buffers_[3] = {};
  size_t output_chunks_ = 0;
  size_t tiles_ = 0;
  size_t scratch_tile_bytes_ = 0;
  size_t window_ = 0;   // Tiles that may be under way; each has scratch of its own.
  size_t retired_ = 0;  // Tiles for which every step has run.
  size_t open_queues_ = 0;
  std::vector<Cursor> cursors_;
  std::vector<size_t> tiles_done_;  // For each step.
  std::vector<size_t> steps_done_;  // For each tile in the window.
  std::vector<uint8_t> scratch_;
};

}  // namespace ibsync::collective
