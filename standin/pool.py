"""A shared pool, as Vertex's pay-as-you-go is: its capacity moves, it refuses calls at random, and it can be down."""

from tokenpace.standin.options import Phase, Pool, Quota

# Six and a half minutes, which then repeat. Users report up to 15% of calls refused over a day, and peaks of 45%.
SHARED_POOL = Quota(
    window_s=10,
    refusal="bare",
    pool=Pool(
        phases=(
            Phase(seconds=90, tpm=2_000_000, refused_share=0.1),
            Phase(seconds=90, tpm=1_000_000, refused_share=0.1),
            Phase(seconds=90, tpm=3_000_000, refused_share=0.02),
            Phase(seconds=40, tpm=0, error="unavailable"),
            Phase(seconds=80, tpm=3_000_000, refused_share=0.15),
        ),
        longest_call_s=120,
    ),
)


def phase_at(pool: Pool, age_s: float) -> Phase:
    """The phase in force that long after the model's first call."""
    left_s = age_s % sum(phase.seconds for phase in pool.phases)
    for phase in pool.phases:
        if (left_s := left_s - phase.seconds) < 0:
            break
    return phase


def capacity(pool: Pool, start_s: int, end_s: int) -> float:
    """The tokens that the pool could take between two times after the model's first call."""
    return sum(phase_at(pool, second + 0.5).tpm for second in range(start_s, end_s)) / 60
