"""One file for each kind of block. A block maps normed hidden states to its rank's part of what joins the residual."""

from collections.abc import Callable
from typing import Any

from model_executors.native.model.blocks.attention import CrossAttention, SelfAttention
from model_executors.native.model.blocks.experts import Experts, NormedExperts
from model_executors.native.model.blocks.latent_attention import LatentAttention
from model_executors.native.model.blocks.layer_embedding import LayerEmbedding
from model_executors.native.model.blocks.mlp import Mlp
from model_executors.native.model.blocks.recurrent import Recurrent
from model_executors.native.model.context import Block
from model_executors.native.model.parameters import BlockParameters
from model_formats.spec import attention as attention_specs
from model_formats.spec import feed_forward as feed_forward_specs
from model_formats.spec import latent_attention as latent_specs
from model_formats.spec import layer_embedding as embedding_specs
from model_formats.spec import recurrent as recurrent_specs

# What runs each kind of entry in a spec. It gets the entry with the sizes of its rank's shard.
BLOCKS: dict[type, Callable[[Any, BlockParameters], Block]] = {
    attention_specs.Attention: SelfAttention,
    attention_specs.CrossAttention: CrossAttention,
    latent_specs.LatentAttention: LatentAttention,
    recurrent_specs.Mamba2: Recurrent,
    recurrent_specs.GatedDeltaNet: Recurrent,
    feed_forward_specs.Mlp: Mlp,
    feed_forward_specs.Experts: Experts,
    feed_forward_specs.NormedExperts: NormedExperts,
    embedding_specs.LayerEmbedding: LayerEmbedding,
}
