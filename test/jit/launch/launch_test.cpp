// The bytes, grids and streams that reach the driver.
#include <random>
#include <utility>

#include "jit/launch/launch_block.h"
#include "test/jit/launch/sample.h"
#include "test/support/recorder.h"
#include "test/support/rejection.h"

namespace kiln {
namespace {

using Sizes = std::array<std::int64_t, 2>;

struct Rig {
  Executable load(Variant variant = sample_variant(), std::optional<Values> usual = {},
                  const Kernel& kernel = sample_kernel()) {
    return {
        recorder.machine(), std::move(variant), {&kernel, 1}, gpu_named("h100"), 0, {"m", "pitch"}, usual};
  }

  Recorder recorder;
  std::array<const void*, 3> tensors{fake_address(0x1000), fake_address(0x2000), fake_address(0x3000)};
  const Addresses addresses{tensors, fake_address(0x100000)};
};

TEST_CASE_FIXTURE(Rig, "a launch has exactly the bytes and the shape of its table") {
  load().launch(Sizes{200, std::int64_t{1} << 33}, addresses, fake_stream(5));

  std::string expected(384, '\0');
  const auto put = [&](int offset, auto value) { std::memcpy(&expected[offset], &value, sizeof value); };
  put(0, RecordedMap{0x1000, {64, 200}, {1ULL << 34}, {64, 128}, 2, 128, 256});
  put(128, RecordedMap{0x2020, {64, 96}, {256}, {8, 96}, 4, 32, 0});
  put(256, std::uint64_t{0x3000});
  put(264, std::uint64_t{0x100000 + 200 * 256});
  put(272, std::int64_t{1} << 33);
  put(280, 200);
  put(288, -1.0F);
  CHECK(recorder.launches == std::vector<RecordedLaunch>{
                                 {"sample", {4, 3, 1}, 384, 200000, 2, true, fake_stream(5), 0, expected}});
}

TEST_CASE_FIXTURE(Rig, "a step with no cluster and no dependence has no attributes") {
  Variant variant = sample_variant();
  variant.steps[0].shape.cluster = 1;
  variant.steps[0].shape.dependent = false;
  load(variant).launch(Sizes{1, 64}, addresses, nullptr);
  CHECK_FALSE(recorder.launches.at(0).cluster);
  CHECK_FALSE(recorder.launches.at(0).dependent);
}

TEST_CASE_FIXTURE(Rig, "a block touches only what changed") {
  const Executable executable = load();
  LaunchBlock block(executable, Sizes{128, 64}, 0);
  block.run(addresses, nullptr);
  block.run(addresses, nullptr);
  CHECK(recorder.encoded.size() == 2);
  CHECK(recorder.moved_maps == 0);

  tensors[1] = fake_address(0x7000);
  block.run(addresses, nullptr);
  CHECK(recorder.encoded.size() == 2);
  CHECK(recorder.moved_maps == 1);

  block.resize(Sizes{512, 64});
  block.run(addresses, nullptr);
  CHECK(recorder.encoded.size() == 3);
  CHECK(recorder.encoded.back().address == 0x1000);
  CHECK(block.workspace_bytes() == 512 * 512);
  CHECK(recorder.contexts_pushed == 0);
}

TEST_CASE_FIXTURE(Rig, "after any resizes and moves, a block equals a launch built afresh") {
  Variant variant = sample_variant();
  // This step also runs where the first is skipped, and its map is then empty.
  variant.steps.push_back(variant.steps[0]);
  variant.steps[1].shape.grid[0] = 2;
  const Executable executable = load(variant);
  Sizes sizes{0, 64};
  LaunchBlock block(executable, sizes, 0);
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    for (unsigned resizes = random() % 3; resizes > 0; --resizes) {
      sizes = {std::array{0, 1, 128, 129}[random() % 4], std::array{64, 72}[random() % 2]};
      block.resize(sizes);
    }
    tensors[random() % 3] = fake_address(0x1000 * (1 + random() % 4));
    block.run(addresses, nullptr);
    const auto patched = std::exchange(recorder.launches, {});
    executable.launch(sizes, addresses, nullptr);
    REQUIRE(patched.size() == (sizes[0] == 0 ? 1 : 2));
    REQUIRE(patched == std::exchange(recorder.launches, {}));
  }
}

TEST_CASE_FIXTURE(Rig, "a launch encodes only the maps that read an unusual value") {
  const Executable executable = load(sample_variant(), Sizes{128, 64});
  recorder.encoded.clear();
  executable.launch(Sizes{128, 64}, addresses, nullptr);
  CHECK(recorder.encoded.empty());
  CHECK(recorder.moved_maps == 2);

  executable.launch(Sizes{127, 64}, addresses, nullptr);
  CHECK(recorder.encoded.size() == 1);
  CHECK(recorder.moved_maps == 3);
}

TEST_CASE_FIXTURE(Rig, "the usual values never change what is launched or refused") {
  Variant variant = sample_variant();
  variant.steps.push_back(variant.steps[0]);
  variant.steps[1].shape.grid[0] = 2;
  const Executable plain = load(variant);
  // Among them an empty tensor, a size past the limit, and a stride that the driver refuses.
  for (const Sizes usual : {Sizes{128, 64}, {0, 64}, {1, 3}, {4097, 64}, {128, 3}}) {
    const Executable drafted = load(variant, usual);
    CHECK_THROWS_AS(drafted.check_limits(Sizes{4097, 64}), Error);
    CHECK_THROWS_AS(drafted.launch(Sizes{128, 3}, addresses, nullptr), Error);
    for (const Sizes sizes : {Sizes{128, 64}, {0, 64}, {1, 3}, {129, 64}, {128, 72}}) {
      plain.launch(sizes, addresses, nullptr);
      const auto expected = std::exchange(recorder.launches, {});
      drafted.launch(sizes, addresses, nullptr);
      CHECK(std::exchange(recorder.launches, {}) == expected);
      LaunchBlock(drafted, sizes, 0).run(addresses, nullptr);
      CHECK(std::exchange(recorder.launches, {}) == expected);
    }
  }
}

TEST_CASE_FIXTURE(Rig, "what an empty tensor or a single row does not use may be anything") {
  Variant variant = sample_variant();
  tensors[0] = nullptr;
  load(variant).launch(Sizes{0, 3}, addresses, nullptr);
  CHECK(recorder.encoded.empty());
  CHECK(recorder.launches.empty());

  variant.steps[0].shape.grid[0] = 2;
  load(variant).launch(Sizes{0, 3}, addresses, nullptr);
  tensors[0] = fake_address(0x1000);
  load(variant).launch(Sizes{1, 3}, addresses, nullptr);
  CHECK(recorder.launches.size() == 2);
}

TEST_CASE_FIXTURE(Rig, "sizes past a limit are refused, and change nothing") {
  Variant variant = sample_variant();
  variant.steps[0].shape.grid[1] = Expr::variable(0) * 20;
  const Executable executable = load(variant);
  LaunchBlock block(executable, Sizes{128, 64}, 0);
  block.run(addresses, nullptr);
  const auto refuses = [&](Sizes sizes, std::string_view words) {
    check_rejects(ErrorCode::invalid_argument, words, [&] { block.resize(sizes); });
  };
  refuses({4097, 64}, "at m = 4097, the number of rows is 4097, but sample[] serves only 0 to 4096");
  refuses({4000, 64}, "the number of blocks along an axis is 80000");
  refuses({2, std::int64_t{1} << 39}, "a stride in bytes");
  block.run(addresses, nullptr);
  CHECK(recorder.launches.at(1) == recorder.launches.at(0));
}

TEST_CASE_FIXTURE(Rig, "a kernel is loaded once, and configured once for each device") {
  CHECK(recorder.machine().profile(1).name == "h100");
  const Executable first = load();
  const Executable second = load();
  CHECK(recorder.attributes_set == 1);
  LaunchBlock(first, Sizes{1, 64}, 1).run(addresses, nullptr);
  LaunchBlock(second, Sizes{1, 64}, 1).run(addresses, nullptr);
  CHECK(recorder.libraries == 1);
  CHECK(recorder.attributes_set == 2);
  CHECK(recorder.launches.at(1).device == 1);
  CHECK(recorder.machine().thread_device() == 0);
}

TEST_CASE_FIXTURE(Rig, "a device of another architecture, or none, is refused") {
  recorder.major_version[1] = 8;
  const Executable executable = load();
  check_rejects(ErrorCode::unsupported, "is for h100 (sm_90a), but device 1",
                [&] { executable.make_ready(1); });
  for (const int device : {2, 1000, -5}) {
    check_rejects(ErrorCode::invalid_argument, "there is no device", [&] { executable.make_ready(device); });
  }
}

TEST_CASE_FIXTURE(Rig, "a kernel that does not match its table is refused and unloaded") {
  Variant variant = sample_variant();
  variant.steps[0].table.bytes = 512;
  check_rejects(ErrorCode::device, "takes 384 bytes of parameters, but its table describes 512",
                [&] { load(variant); });
  Kernel garbled = sample_kernel();
  garbled.cubin[0] = 'x';
  CHECK_THROWS_AS(load(sample_variant(), {}, garbled), KernelRefused);
  CHECK(recorder.libraries == 0);
  load();
  CHECK_THROWS_AS(load(variant), KernelRefused);
  CHECK(recorder.libraries == 1);
}

}  // namespace
}  // namespace kiln
