"""Every number that a variant's status rests on, with the reason for it. docs/measuring.md gives the rules in words."""

# The strict rule for an encoder. An error is a vector's relative L2 distance from the original's in float32.
FLOAT32_TOLERANCE = 2e-4  # Summing in another order gives about 1e-6, and the tanh GELU for the exact one gives 1e-3.
HALF_FACTOR = 3  # A variant rounds at other places than the original, so it may be this many times as far off.
HALF_CAP = 0.25  # Beyond this a vector is simply wrong, however far off the original is there.
USUAL_ERROR = 2  # The original's error can be tiny at one vector by luck, so we use at least this times its median.
NARROW = 16  # An output of fewer values can lie near zero by chance, so its error is taken against its typical size.
RECHECK_GROWTH = 2  # One batch is too few inputs to judge a variant anew, so its worst error may grow by this much.

# Unstable tokens, at which some models amplify rounding thousands of times. Each pair is for float32, then half.
MATMUL_NOISE = 3e-7  # This is about the relative error of a float32 matmul. Half precision takes half its epsilon.
NOISE_DRAWS = (1, 1, 1, 1), (2, 2, 4, 4, 8, 8)  # Each draw's loudness. Only a loud one flips a token in half precision.
UNSTABLE = 1 / 4, 1 / 6  # Noise must move a vector by this share of the tolerance. A stable one moves by a hundredth.
MOST_EXCESS = 30, 10  # A few draws miss the worst that rounding can do, so a variant may be this many times as far off.
MOST_UNSTABLE_ROWS = 64, 16  # Each costs several runs of the original, and rounding upsets only a few.

# Faults in a lossy encoder. An error here is in units of its output's spread, which is how far that output's vectors
# lie from their mean. On real models, int8 typically gives 0.05 to 0.1, and up to 0.5 on its worst input.
LEAST_SPREAD = 0.25  # Rounding is relative to the vectors' size, so a spread counts as at least this share of that.
NO_SPREAD = 2e-3  # Under this share of their size, the original's vectors are all alike too.
CONSTANT = 0.1  # A variant with under this share of the original's spread gives one answer to everything.
OUTLIER = 4  # Rounding treats inputs much alike, so an error of this many times the median stands out.
LOST = 0.6  # An input is lost if it stands out with this error, which lies just above that of int8's worst input.
DRIFT = 0.2  # A median error over this is a fault. It is twice int8's, and less than a missing block's.
DRIFT_ELSEWHERE = 0.5  # An output that the task does not read may be untrained, and then amplifies rounding.
ONE_STEP = 0.15  # The embeddings or one layer may add this relative error. With int8 they add 0.03 at most.
FROM_PADDING = 0.1  # From this error on, an input is run again alone, to see whether its padding is the cause.
IN_A_GROUP = 0.1  # This is the least error that stands out in a group. A truncated classifier's long inputs have 0.2.
MOST_OF_A_GROUP = 0.6  # So much of a group must stand out. Not all does, since a sure answer hardly moves.
FEWEST_INPUTS, FEWEST_TOKENS = 3, 8  # A smaller group could stand out by luck, as one long name's tokens do.
LOST_TOKEN_ERROR = 0.8  # A token of zeros, or another token's, is off by about 1. int8 stays under 0.2 at a stable one.
FEWEST_LOST_TOKENS, MOST_TRIED = 3, 4  # Noise may miss one unstable token. Each input that is tried costs seven runs.

# Ties between a generator's tokens. A margin is a difference of log-probabilities under the original.
TIE = 1e-4  # Summing in another order moves a float32 log-probability by about 1e-5.
TIE_SIGMAS = 6  # A margin, seen by two models, has twice the error of one score, and this is three times that.
WIDEST_TIE = 0.5  # These are odds of 5 to 3. An original whose own rounding asks for more is too unstable to judge by.
MOST_SCORE_ERROR = 2.5  # A variant's scores may be off by so many times the original's, as it rounds at other places.
MOST_TIES = 8  # So many may be tipped in one beam search. More would let nearly any text pass.

# Faults in a lossy generator.
SCORE_DRIFT = 0.35  # Its log-probabilities may typically be off by this much. int8 gives 0.1 to 0.2.
LOST_TOKEN = 0.25  # A token is lost if it scores this share of the way from the original's best to an average one.

# Quality. Against the original, each metric's default limit stands beside it, in tasks/.
LABELLED_MAX_DROP = 0.02  # This is tighter than against the original, where a change for the better is a loss too.
SHUFFLES = 5  # The average of so many shuffles of the answers is steady enough to stand for chance.
