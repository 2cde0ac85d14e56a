"""The key-value memory network (Miller et al., 2016).

Shapes: B batch, M memories, J words, K candidates, D embedding.
"""

from typing import Annotated, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from recurra.config import Config
from recurra.models.memory.attention import attend, bag_of_words
from recurra.nn.dense import linear


class KeyValueConfig(Config):
    embedding_size: Annotated[int, Field(gt=0, le=4096)] = 50
    hops: Annotated[int, Field(gt=0, le=100)] = 3
    tables: Literal["shared", "per-hop"] = "shared"  # What embeds the values.
    answer: Literal["attention", "memories", "entities"] = "attention"
    learn_entities: bool = False


class Reading(NamedTuple):
    """Words are padded with 0. They count among `used`, so a step gathers from each table only once."""

    question: Tensor  # [B, J]
    keys: Tensor  # [B, M, J]
    values: Tensor  # [B, M]
    used: Tensor  # The batch's words, ascending from 0.

    @classmethod
    def of(cls, question: Tensor, keys: Tensor, values: Tensor, words: int) -> "Reading":
        """From words that count in a vocabulary of that size."""
        seen = torch.zeros(words, dtype=torch.bool)
        for each in (0, question, keys, values):
            seen[each] = True
        local = seen.cumsum(0) - 1
        return cls(local[question], local[keys], local[values], seen.nonzero()[:, 0])


class Answer(NamedTuple):
    logs: Tensor  # [B, M]: the log probability that each memory adds to its value.
    attention: Tensor  # [B, M], of the last hop.
    entity_logs: Tensor | None  # [B, K], where every entity is a candidate.


class Table(nn.Module):
    """Entities that keep their random codes cannot be learned by heart, so answers must come from memory."""

    def __init__(self, config: KeyValueConfig, words: int, first_entity: int) -> None:
        super().__init__()
        self.words = nn.Parameter(0.1 * torch.randn(first_entity, config.embedding_size))
        codes = functional.normalize(torch.randn(words - first_entity, config.embedding_size))
        self.entities = nn.Parameter(codes, requires_grad=config.learn_entities)

    def forward(self, used: Tensor) -> Tensor:
        first = len(self.words)
        entities = self.entities.index_select(0, (used - first).clamp(min=0))
        return torch.where(
            used[:, None] < first, self.words.index_select(0, used.clamp(max=first - 1)), entities
        )


class KeyValueMemory(nn.Module):
    def __init__(self, config: KeyValueConfig, words: int, first_entity: int) -> None:
        super().__init__()
        self.config, self.first_entity = config, first_entity
        self.reads = config.hops - (config.answer == "attention")  # Then the last hop only points.
        count = 1 + self.reads * (config.tables == "per-hop")
        self.tables = nn.ModuleList(Table(config, words, first_entity) for _ in range(count))

    def forward(self, reading: Reading) -> Answer:
        tables = [table(reading.used) for table in self.tables]
        query = bag_of_words(tables[0], reading.question, position_encoding=True)  # [B, D]
        keys = bag_of_words(tables[0], reading.keys, position_encoding=True)  # [B, M, D]
        values = [functional.embedding(reading.values, table) for table in tables[1:] or tables]
        real = reading.values != 0
        for hop in range(self.reads):
            read, attention = attend(query, keys, values[hop % len(values)], real)
            query = query + read
        if self.config.answer == "attention":
            logs = _log_shares(query, keys, real)
            return Answer(logs, logs.exp() * real, None)
        # Several memories may hold one value, which is a candidate only once.
        first = real & ~(reading.values[:, :, None] == reading.values[:, None]).tril(-1).any(2)
        if self.config.answer == "memories":
            return Answer(_log_shares(query, values[-1], first), attention, None)
        entity_logs = linear(query, self.tables[-1].entities).float().log_softmax(1)
        logs = entity_logs.gather(1, (reading.used[reading.values] - self.first_entity).clamp(min=0))
        return Answer(logs.masked_fill(~first, torch.finfo(logs.dtype).min), attention, entity_logs)


def _log_shares(query: Tensor, candidates: Tensor, real: Tensor) -> Tensor:
    scores = (candidates * query[:, None]).sum(2).float()
    return scores.masked_fill(~real, torch.finfo(scores.dtype).min / 2).log_softmax(1)
