#include "replicas/start.h"

#include <gmock/gmock.h>

#include "replicas/fake_core.h"

namespace graft::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

std::vector<std::string> hostfiles_of(const std::string& hosts, int num_replicas, int num_ranks) {
  std::vector<std::string> files;
  for (const Seating& seating : seat_replicas(parse_hosts(hosts), num_replicas, num_ranks)) {
    files.push_back((seating.has_relay ? "relay " : "") + seating.hostfile);
  }
  return files;
}

TEST(Seating, RanksOfAllReplicasGetSeparateSharesOfTheMachine) {
  const std::vector<Seating> seatings = seat_replicas({Host()}, 2, 2);
  EXPECT_THAT(seatings[0].seats, ElementsAre(Seat{0, 4}, Seat{1, 4}));
  EXPECT_THAT(seatings[1].seats, ElementsAre(Seat{2, 4}, Seat{3, 4}));
  EXPECT_EQ(seatings[1].hostfile, "");
}

TEST(Seating, ReplicasSpreadOverMachinesAndTheirRanksStayTogether) {
  EXPECT_THAT(hostfiles_of("a slots=8\nb slots = 8 max_slots=8 port=22 # far\n\n", 3, 2),
              ElementsAre("a slots=2\n", "relay a slots=1\nb slots=2 port=22\n", "a slots=2\n"));
  EXPECT_THAT(hostfiles_of("a\nb", 2, 4),
              ElementsAre("a slots=4\n", "relay a slots=1\nb slots=4\n"));
  EXPECT_THAT(hostfiles_of("a\na\nb slots=2\nc slots=4", 2, 4),
              ElementsAre("a slots=2\nb slots=2\n", "relay a slots=1\nc slots=4\n"));
  EXPECT_THAT(seat_replicas(parse_hosts("a\nb"), 3, 1)[2].seats, ElementsAre(Seat{1, 2}));
}

TEST(Seating, ABadHostFileIsRefused) {
  for (const char* text : {"# none\n", "a slots=0", "a slots=many", "a slots=99999999999"}) {
    EXPECT_THROW(parse_hosts(text), OptionError) << text;
  }
}

class StartReplicas : public testing::Test {
 protected:
  // `prepare` may change a replica's info, or throw.
  int start(int count, int num_cores, const std::function<void(Seat, EngineInfo&)>& prepare) {
    const Launch launch = [&](const auto&, const auto&, const Seating& seating, Outbox& outbox) {
      auto core = std::make_unique<FakeCore>(outbox);
      prepare(seating.seats.front(), core->facts);
      return core;
    };
    const StartedReplicas started =
        start_replicas({.data_parallel_size = count}, num_cores, launch, outbox_);
    warning_ = started.warnings.empty() ? "" : started.warnings.front();
    return started.engine ? started.engine->info().num_replicas : 1;
  }

  Outbox outbox_;
  std::string warning_;
};

TEST_F(StartReplicas, NoMoreStartThanThereAreCores) {
  EXPECT_EQ(start(3, 3, [](Seat, EngineInfo&) {}), 3);
  EXPECT_EQ(warning_, "");
  EXPECT_EQ(start(1 << 30, 2, [](Seat, EngineInfo&) {}), 2);
  EXPECT_THAT(warning_, AllOf(HasSubstr("only 2 replicas run"), HasSubstr("needs a core")));
}

TEST_F(StartReplicas, FewerAreTriedWhileTheirSharesOfMemoryAreTooSmall) {
  for (const int most : {3, 1}) {
    const auto prepare = [=](Seat seat, EngineInfo&) {
      if (seat.count > most) throw OptionError("The weights do not fit.");
    };
    EXPECT_EQ(start(8, 8, prepare), most);
    EXPECT_THAT(warning_, HasSubstr("The weights do not fit."));
  }
}

TEST_F(StartReplicas, OnesThatWouldGiveOtherBitsAreLeftOut) {
  const auto prepare = [](Seat seat, EngineInfo& info) {
    info.fingerprint = seat.index == 1 ? "other" : "same";
    info.instruction_set = seat.index == 2 ? "cuda_sm90" : "avx2";
  };
  EXPECT_EQ(start(4, 4, prepare), 2);
  EXPECT_THAT(warning_, AllOf(HasSubstr("another checkpoint"), HasSubstr("the cuda_sm90 kernels")));
}

}  // namespace
}  // namespace graft::test
