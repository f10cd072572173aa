"""G[t]: the return from each step of an episode."""

from pgrun.kernels.each import PerEpisode, PerRun, PerStep, each_episode


@each_episode
def reward_to_go(rewards: PerStep, gamma: PerRun[float], out: PerStep) -> None:
    """G[t] = r[t] + γ G[t+1]"""
    following = 0.0
    for t in range(len(rewards) - 1, -1, -1):
        out[t] = following = rewards[t] + gamma * following


@each_episode
def lambda_return(
    rewards: PerStep,
    values: PerStep,
    final_value: PerEpisode[float],
    gamma: PerRun[float],
    gae_lambda: PerRun[float],
    out: PerStep,
) -> None:
    """G[t] = r[t] + γ ((1−λ) V[t+1] + λ G[t+1]), with G = V = `final_value` after the last step.

    G − V is the generalised advantage estimate (Schulman et al., 2016). At λ = 1, with a final value
    of 0, G is exactly the reward to go.
    """
    following = next_value = final_value
    for t in range(len(rewards) - 1, -1, -1):
        future = (1 - gae_lambda) * next_value + gae_lambda * following
        out[t] = following = rewards[t] + gamma * future
        next_value = values[t]
