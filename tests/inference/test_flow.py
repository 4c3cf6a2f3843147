import pytest
import torch
from torch.distributions import Normal

from halfmode.inference.flow import ConditionalFlow
from halfmode.inference.model_store import set_torch_seed


@pytest.fixture(autouse=True)
def seed_torch():
    with set_torch_seed(0):
        yield


def train_flow(flow, compute_loss, step_count):
    optimiser = torch.optim.Adam(flow.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.01, step_count)
    for _ in range(step_count):
        optimiser.zero_grad()
        compute_loss().backward()
        optimiser.step()
        schedule.step()
    return flow


def test_density_is_normalised_and_matches_samples():
    flow, context = ConditionalFlow(2, 1), torch.ones(1, 1)
    for weight in flow.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    grid = torch.linspace(-12, 12, 241)
    nodes = torch.cartesian_prod(grid, grid)
    probability = flow.log_prob(nodes[None], context)[0].exp().detach() * 0.01
    assert probability.sum() == pytest.approx(1, abs=0.01)
    assert torch.allclose(probability @ nodes, flow.transform(torch.randn(1, 20_000, 2), context)[0].mean(0), atol=0.05)


@pytest.mark.parametrize(("centre", "std"), [(8.9, 0.1), (1e4, 50.0), (7.0, 0.0)])
def test_offset_or_constant_labels_give_finite_samples_in_range(centre, std):
    flow, labels, context = ConditionalFlow(2, 1), centre + std * torch.randn(64, 4, 2), torch.zeros(64, 1)
    flow.fit_standardisation(labels)
    train_flow(flow, lambda: -flow.log_prob(labels, context).mean(), 20)
    samples = flow.transform(torch.randn(1, 100_000, 2), context[:1])
    assert (samples - centre).abs().max() < 7 * std + 0.01


def test_marginal_objective_excludes_noise_and_posterior_samples_add_it_twice():
    """The intrinsic scatter of θ and the noise of each datum both have a standard deviation of 1."""
    data, context = (
        2**0.5 * Normal(0, 1).icdf((torch.arange(200) + 0.5) / 200)[:, None, None],
        torch.zeros(200, 1),
    )

    def sample_posterior():
        return data + torch.randn(200, 8, 1)

    def compute_log_densities(samples):
        return (Normal(samples, 1).log_prob(data)[..., 0],) * 2

    def compute_marginal_loss():
        flow_samples = marginal_flow.transform(torch.randn(200, 8, 1), context)
        return -marginal_flow.estimate_log_marginal(
            context, flow_samples, sample_posterior(), compute_log_densities
        ).mean()

    marginal_flow, posterior_sample_flow = ConditionalFlow(1, 1, 1), ConditionalFlow(1, 1, 1)
    train_flow(marginal_flow, compute_marginal_loss, 100)
    train_flow(posterior_sample_flow, lambda: -posterior_sample_flow.log_prob(sample_posterior(), context).mean(), 100)
    standard_deviations = [
        flow.transform(torch.randn(1, 20_000, 1), context[:1]).std() for flow in (marginal_flow, posterior_sample_flow)
    ]
    assert standard_deviations == pytest.approx([1, 3**0.5], rel=0.08)
    assert compute_marginal_loss().item() == pytest.approx(Normal(0, 2**0.5).entropy().item(), abs=0.03)
