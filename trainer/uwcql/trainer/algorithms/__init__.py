"""Each algorithm is a file of losses. `recipes.RECIPES` has its settings, under the same name."""

from uwcql.trainer.actors import GaussianActor
from uwcql.trainer.agent import Algorithm
from uwcql.trainer.algorithms import bc, cql, fisher_brc, paper, td3bc, uwcql

ALGORITHMS = {
    "uwcql": Algorithm(uwcql.actor_loss, uwcql.critic_loss),
    "paper": Algorithm(cql.actor_loss, paper.critic_loss, actor=GaussianActor),
    "cql": Algorithm(cql.actor_loss, cql.critic_loss, actor=GaussianActor),
    "td3bc": Algorithm(td3bc.actor_loss, td3bc.critic_loss),
    "fisher-brc": Algorithm(fisher_brc.actor_loss, fisher_brc.critic_loss, fisher_brc.behaviour_loss, GaussianActor),
    "bc": Algorithm(bc.actor_loss),
}
