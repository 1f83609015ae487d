"""The paper's Algorithms 1 and 2, written out directly, as references for the scripts.

They share nothing with the scripts but their initial weights and their random draws. They work in float64 on lists of
weights, copy a whole network at every target update, and get alpha from the problem's Lagrange conditions.
"""

import numpy as np
import torch
import torch.nn.functional as F

BASELINE_SETTINGS = dict(m=1, lam=1, beta=0, restart_period=0, share_sample=False)


def copy_weights(weights):
    return [weight.detach().double().clone() for weight in weights]


def copy_trainable_weights(network):
    return [weight.requires_grad_() for weight in copy_weights(network.parameters())]


def forward_mlp(weights, x):
    for i in range(0, len(weights), 2):
        x = (x.relu() if i else x) @ weights[i].T + weights[i + 1]
    return x


def forward_twin_critics(weights, obs, action):
    return [forward_mlp(half, torch.hstack([obs, action]))[:, 0] for half in (weights[:6], weights[6:])]


def forward_dueling_network(weights, frames):
    x = frames / 255
    for i, stride in enumerate([4, 2, 1]):
        x = F.conv2d(x, weights[2 * i], weights[2 * i + 1], stride).relu()
    value = forward_mlp(weights[6:10], x.flatten(1))
    advantage = forward_mlp(weights[10:], x.flatten(1))
    return value + advantage - advantage.mean(1, keepdim=True)


def solve_lagrange_conditions(residuals, lam):
    """Minimizes |alpha . residuals|^2 + lam mean(Gram) |alpha|^2, subject to sum(alpha) = 1."""
    m = len(residuals)
    gram = np.array([[float(a @ b) for a in residuals] for b in residuals])
    system = np.block([[2 * (gram + lam * gram.mean() * np.eye(m)), np.ones((m, 1))], [np.ones((1, m)), 0]])
    return np.linalg.solve(system, [0] * m + [1])[:m]


def take_gradient_step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


class ReferenceAgent:
    """What both algorithms do. A baseline is the case of one target, beta 0 and a sample of one minibatch."""

    def __init__(self, args, draws):
        self.args = args
        self.draws = draws  # the script's samples, each with the generator's state after it
        self.minibatches = []
        settings = BASELINE_SETTINGS | {"raa_batch_size": args.batch_size}
        vars(self).update({name: getattr(args, name, value) for name, value in settings.items()})
        self.c = 1
        self.previous_residual_sum = np.inf
        self.residual_sum = 0
        self.update_count = 0
        self.restart_count = 0

    def get_minibatch(self):
        if not self.minibatches:
            sample, generator = self.draws.pop()
            obs, action, reward, next_obs, terminated = (x.double() for x in sample)
            assert len(obs) == self.raa_batch_size
            q, v = self.compute_values(self.history[-min(self.c, self.m) :], obs, action, next_obs, generator)
            tq = [reward + self.args.gamma * (1 - terminated) * value for value in v]
            self.alpha = solve_lagrange_conditions([b - a for a, b in zip(q, tq, strict=True)], self.lam)
            y = sum(w * (self.beta * a + (1 - self.beta) * b) for w, a, b in zip(self.alpha, q, tq, strict=True))
            self.residual = float(((tq[-1] - q[-1]) ** 2).mean())
            n = self.args.batch_size
            for i in range(0, len(y) - n + 1, n) if self.share_sample else [0]:
                self.minibatches.append((obs[i : i + n], action[i : i + n], y[i : i + n]))
        return self.minibatches.pop(0)

    def apply_adaptive_restart(self):
        depth = min(self.c, self.m)
        self.c += 1
        self.update_count += 1
        self.residual_sum += self.residual
        if self.restart_period and self.update_count % self.restart_period == 0:
            if self.residual_sum > self.previous_residual_sum:
                self.c = 1
                self.previous_residual_sum = np.inf
                self.restart_count += 1
            else:
                self.previous_residual_sum = self.residual_sum
            self.residual_sum = 0
        if min(self.c, self.m) != depth:
            self.minibatches = []

    def push_target(self, weights):
        self.history = [*self.history[1:], copy_weights(weights)]
        self.minibatches = []


class Algorithm1(ReferenceAgent):
    def __init__(self, agent, draws):
        super().__init__(agent.args, draws)
        self.online = copy_trainable_weights(agent.policy)
        self.history = [copy_weights(self.online) for _ in range(self.m)]
        self.optimizer = torch.optim.RMSprop(self.online, self.args.learning_rate, alpha=0.95, eps=0.01)

    def compute_values(self, targets, obs, action, next_obs, generator):
        q = [forward_dueling_network(w, obs)[range(len(obs)), action[:, 0].long()] for w in targets]
        return q, [forward_dueling_network(w, next_obs).max(1).values for w in targets]

    def update(self, step):
        if step % self.args.train_frequency == 0:
            obs, action, y = self.get_minibatch()
            error = forward_dueling_network(self.online, obs)[range(len(y)), action[:, 0].long()] - y
            losses = torch.where(error.abs() < 1, error**2 / 2, error.abs() - 0.5)
            take_gradient_step(self.optimizer, losses.sum())
            self.metrics = {"losses/td_loss": losses.mean().item()}
            self.apply_adaptive_restart()
        if step % self.args.target_network_frequency == 0:
            self.push_target(self.online)

    def get_networks(self):
        return [self.online, *self.history]


class Algorithm2(ReferenceAgent):
    def __init__(self, agent, draws):
        super().__init__(agent.args, draws)
        self.actor = copy_trainable_weights(agent.policy)
        self.critics = copy_trainable_weights(agent.critic)
        self.target_actor = copy_weights(self.actor)
        self.history = [copy_weights(self.critics) for _ in range(self.m)]
        self.actor_optimizer = torch.optim.Adam(self.actor, self.args.learning_rate)
        self.critic_optimizer = torch.optim.Adam(self.critics, self.args.learning_rate)

    def compute_values(self, targets, obs, action, next_obs, generator):
        noise = self.args.policy_noise * torch.randn(action.shape, generator=generator)
        noise = noise.clip(-self.args.noise_clip, self.args.noise_clip)
        next_action = (forward_mlp(self.target_actor, next_obs).tanh() + noise).clip(-1, 1)
        q = [torch.minimum(*forward_twin_critics(w, obs, action)) for w in targets]
        return q, [torch.minimum(*forward_twin_critics(w, next_obs, next_action)) for w in targets]

    def compute_polyak_average(self, target, online):
        return [(1 - self.args.tau) * a + self.args.tau * b.detach() for a, b in zip(target, online, strict=True)]

    def update(self, step):
        obs, action, y = self.get_minibatch()
        loss = sum(((q - y) ** 2).mean() for q in forward_twin_critics(self.critics, obs, action))
        take_gradient_step(self.critic_optimizer, loss)
        self.metrics = {"losses/qf_loss": loss.item() / 2}
        self.apply_adaptive_restart()
        if step % self.args.policy_frequency == 0:
            loss = -forward_twin_critics(self.critics, obs, forward_mlp(self.actor, obs).tanh())[0].mean()
            take_gradient_step(self.actor_optimizer, loss)
            self.metrics["losses/actor_loss"] = loss.item()
            self.target_actor = self.compute_polyak_average(self.target_actor, self.actor)
            self.push_target(self.compute_polyak_average(self.history[-1], self.critics))

    def get_networks(self):
        return [self.actor, self.critics, self.target_actor, *self.history]
