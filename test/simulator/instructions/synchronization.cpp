// Barriers, mbarriers, fences, programmatic dependent launch and setmaxnreg.
#include "test/simulator/grid.h"

namespace kiln::sim {
namespace {

void emit_warp_barrier(Decoder& decoder) {
  decoder.require({"sync"});
  decoder.emit([members = decoder.source(0)](Warp& warp, Mask lanes) { warp.converge(members, lanes); });
}

void emit_cluster_barrier(Decoder& decoder) {
  decoder.ignore({"aligned", "release", "acquire"});
  if (decoder.take("arrive")) {
    decoder.emit([is_relaxed = decoder.take("relaxed")](Warp& warp, Mask) {
      if (!warp.converge()) return;
      WarpBarrier& barrier = warp.block.cluster.barrier;
      if (warp.cluster_arrivals++ != barrier.phase)
        fault("it arrives on the cluster's barrier twice in a phase");
      is_relaxed ? barrier.gathered.join(warp.clock_at_fence) : warp.release_to(barrier.gathered);
      ++barrier.arrived;
      barrier.complete_if_full(warp.block.cluster.live_warps);
      warp.grid.announce(warp);
    });
    return;
  }
  decoder.require({"wait"});
  decoder.emit([](Warp& warp, Mask) {
    const WarpBarrier& barrier = warp.block.cluster.barrier;
    if (warp.cluster_arrivals == 0) fault("it waits for the cluster's barrier without having arrived");
    if (barrier.phase >= warp.cluster_arrivals) return warp.clock.join(barrier.completed);
    warp.stall(
        [&] { return fmt::format("the cluster's barrier, where {} warps have arrived", barrier.arrived); });
  });
}

// bar.sync id, threads; and bar.arrive
void emit_block_barrier(Decoder& decoder) {
  decoder.ignore({"cta", "aligned"});
  const bool waits = decoder.take("sync");
  if (!waits) decoder.require({"arrive"});
  const Register id = decoder.source(0);
  const std::optional<Register> threads =
      decoder.operand_count() > 1 ? std::optional(decoder.source(1)) : std::nullopt;

  decoder.emit([=](Warp& warp, Mask lanes) {
    if (!warp.converge()) return;
    const u64 index = warp.get_uniform(id, lanes), count = threads ? warp.get_uniform(*threads, lanes) : 0;
    if (index >= warp.block.barriers.size() || count % warp_size != 0)
      fault("there is no barrier {} for {} threads", index, count);
    WarpBarrier& barrier = warp.block.barriers[index];
    if (barrier.arrived++ != 0 && barrier.expected != count / warp_size)
      fault("it expects {} threads at barrier {}, and another warp {}", count, index,
            barrier.expected * warp_size);
    barrier.expected = count / warp_size;
    warp.release_to(barrier.gathered);
    if (waits) barrier.waiters.push_back(&warp.barrier_wait.emplace());
    barrier.complete_if_full(warp.block.live_warps);
    warp.grid.announce(warp);
  });
  if (!waits) return;

  decoder.emit([=](Warp& warp, Mask lanes) {
    const BarrierWait& wait = *warp.barrier_wait;
    if (!wait.is_over) {
      return warp.stall([&warp, index = warp.get(id, first_lane(lanes))] {
        return fmt::format("barrier {}, where {} warps have arrived", index,
                           warp.block.barriers[index].arrived);
      });
    }
    warp.clock.join(wait.clock);
  });
}

Action initialize_mbarrier(Decoder& decoder, Space space) {
  return [address = decoder.address(0, space), count = decoder.source(1)](Warp& warp, Mask lanes) {
    for (const int lane : LanesOf(lanes)) {
      const SharedPlace place = warp.locate_shared(address, lane, sizeof(u64));
      warp.access_shared(place, sizeof(u64), warp.now(), true);
      const u32 actor = warp.block.cluster.add_actor("a bulk copy", nullptr);
      place.block.mbarriers.insert_or_assign(
          place.offset, Mbarrier(actor, place.offset, static_cast<u32>(warp.get(count, lane))));
    }
  };
}

// mbarrier.arrive _, [barrier], count; where with .expect_tx the count is of bytes.
Action arrive_on_mbarrier(Decoder& decoder, Space space) {
  if (decoder.operand(0).text != "_") decoder.unknown();
  const bool expects = decoder.take("expect_tx"), is_relaxed = decoder.take("relaxed");
  const std::optional<Register> count =
      decoder.operand_count() > 2 ? std::optional(decoder.source(2)) : std::nullopt;
  return [=, address = decoder.address(1, space)](Warp& warp, Mask lanes) {
    for (const int lane : LanesOf(lanes)) {
      Mbarrier& barrier = warp.mbarrier(warp.locate_shared(address, lane, sizeof(u64)));
      const i64 amount = count ? static_cast<u32>(warp.get(*count, lane)) : 1;
      barrier.gathered.join(is_relaxed ? warp.clock_at_fence : warp.clock);
      if (expects) barrier.expect_bytes(amount);
      barrier.arrive(expects ? 1 : amount);
    }
    warp.tick();
    warp.grid.announce(warp);
  };
}

Action test_mbarrier(Decoder& decoder, Space space) {
  decoder.require({"parity"});
  return [address = decoder.address(1, space), phase = decoder.source(2), result = decoder.destination()](
             Warp& warp, Mask lanes) {
    Mbarrier* barrier = nullptr;
    u64 last_address = 0;
    bool has_polled = false;
    for (const int lane : LanesOf(lanes)) {
      const u64 place = warp.effective(address, lane);
      if (std::exchange(last_address, place) != place || barrier == nullptr)
        barrier = &warp.mbarrier(warp.locate_shared(address, lane, sizeof(u64)));
      const bool is_complete = barrier->test(warp.get(phase, lane), warp.clock);
      warp.set(result, lane, is_complete);
      if (!is_complete && !std::exchange(has_polled, true))
        warp.poll(place, [barrier] { return barrier->describe(); });
    }
  };
}

Action mbarrier_operation(Decoder& decoder) {
  const Space space = decoder.space();
  decoder.require({"b64"});
  decoder.ignore_scope();
  decoder.ignore({"release", "acquire"});
  if (decoder.take("init")) return initialize_mbarrier(decoder, space);
  if (decoder.take("arrive")) return arrive_on_mbarrier(decoder, space);
  if (decoder.take_one_of({"test_wait", "try_wait"}) < 0) decoder.unknown();
  return test_mbarrier(decoder, space);
}

Action fence(Decoder& decoder) {
  if (decoder.take("proxy")) {
    decoder.require({"async"});
    return [covers_shared = decoder.space() != Space::global](Warp& warp, Mask) {
      if (covers_shared) warp.clock.fence_proxy();
      warp.tick();
    };
  }
  decoder.ignore_scope();
  decoder.ignore({"gl", "sc", "acq_rel", "release", "mbarrier_init"});
  return [publishes = !decoder.take("acquire")](Warp& warp, Mask) {
    if (publishes) warp.release_to(warp.clock_at_fence);
  };
}

Action control_dependency(Decoder& decoder) {
  if (decoder.take("launch_dependents")) return [](Warp&, Mask) {};
  decoder.require({"wait"});
  return [](Warp& warp, Mask) { warp.clock.advance(end_of_previous_grid); };
}

Action set_register_count(Decoder& decoder) {
  decoder.require({"sync", "aligned", "u32"});
  const bool grows = decoder.take_one_of({"inc", "dec"}) == 0;
  return [=, count = static_cast<int>(decoder.immediate(0))](Warp& warp, Mask) {
    if (!warp.converge()) return;
    const int wanted = count - warp.register_count;
    if (grows ? wanted < 0 : wanted > 0) fault("its threads have {} registers already", warp.register_count);
    if (wanted > warp.block.free_registers)
      return warp.stall([wanted] { return fmt::format("{} more registers for each thread", wanted); });
    warp.block.free_registers -= wanted;
    warp.register_count = count;
    warp.grid.announce(warp);
  };
}

Action sleep(Decoder& decoder) {
  decoder.require({"u32"});
  return [](Warp& warp, Mask) { warp.yield(); };
}

}  // namespace

bool decode_synchronization(Decoder& decoder) {
  if (decoder.name() != "bar" && decoder.name() != "barrier") {
    static constexpr Decoder::Maker makers[] = {
        {"mbarrier", mbarrier_operation},       {"fence", fence},     {"membar", fence},
        {"griddepcontrol", control_dependency}, {"nanosleep", sleep}, {"setmaxnreg", set_register_count}};
    return decoder.emit_from(makers);
  }
  if (decoder.take("warp")) {
    emit_warp_barrier(decoder);
  } else if (decoder.take("cluster")) {
    emit_cluster_barrier(decoder);
  } else {
    emit_block_barrier(decoder);
  }
  return true;
}

}  // namespace kiln::sim
