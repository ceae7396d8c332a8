"""The half of NeMo's exporter that loads a model and generates from it."""

import contextlib
import os
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import grpc

from enginehouse.client import Client
from enginehouse.encoding import check_ordered
from enginehouse.endpoint import FilePath
from enginehouse.errors import Error, invalid
from enginehouse.nemo import generation
from enginehouse.nemo.generation import Request, Words, per_prompt, words_per_prompt
from enginehouse.nemo.repository import MODEL, Repository, adapter_name
from enginehouse.values import Model


class Serving:
    def __init__(
        self,
        model_dir: FilePath,
        lora_ckpt_list: Sequence[FilePath] | None = None,
        load_model: bool = True,
        use_python_runtime: bool = True,
        enable_chunked_context: bool | None = None,
        max_tokens_in_paged_kv_cache: int | None = None,
        multi_block_mode: bool = False,
    ) -> None:
        """The LoRA checkpoints get the uids "0", "1" and so on. The choice of runtime has no effect."""
        check_ordered("lora_ckpt_list", lora_ckpt_list or ())
        self.model_dir = os.fspath(model_dir)
        self.lora_ckpt_list = lora_ckpt_list
        self.use_python_runtime = use_python_runtime
        self.enable_chunked_context = enable_chunked_context
        self.max_tokens_in_paged_kv_cache = max_tokens_in_paged_kv_cache
        self.multi_block_mode = multi_block_mode
        self.model: Model | None = None
        self._repository = Repository.of(model_dir)
        self._loras: dict[str, str] = {}
        # A model that is about to be replaced may have been built without LoRA.
        if load_model and (artifact := self._repository.artifact()):
            self._load(with_loras=artifact.limits.max_lora_rank > 0)

    @property
    def get_hidden_size(self) -> int | None:
        return self.model.hidden_size if self.model else None

    def forward(
        self,
        input_texts: Sequence[str],
        max_output_len: int = 64,
        top_k: int = 1,
        top_p: float = 0.0,
        temperature: float = 1.0,
        stop_words_list: Words | None = None,
        bad_words_list: Words | None = None,
        no_repeat_ngram_size: int | None = None,
        task_ids: Sequence[str] | None = None,
        lora_uids: Sequence[str] | None = None,
        prompt_embeddings_table: Any = None,
        prompt_embeddings_checkpoint_path: FilePath | None = None,
        streaming: bool = False,
        output_log_probs: bool = False,
        output_context_logits: bool = False,
        output_generation_logits: bool = False,
        **sampling_kwargs: Any,
    ) -> Any:
        """The new text of each beam of each prompt; when streaming, a generator of the texts so far.

        With any `output_` switch, a tuple: the texts, then those asked for of log probabilities, generation logits
        and context logits.
        """
        # The name in earlier releases.
        max_output_len = sampling_kwargs.pop("max_output_token", None) or max_output_len
        shared = generation.sampling(top_k, top_p, temperature, sampling_kwargs) | {
            "max_tokens": max_output_len,
            "no_repeat_ngram_size": no_repeat_ngram_size,
            "prompt_embeddings": prompt_embeddings_table,
            "logprobs": 0 if output_log_probs else None,
            "context_logits": output_context_logits or None,
            "generation_logits": output_generation_logits or None,
        }
        path = prompt_embeddings_checkpoint_path
        # NeMo wanted a task's name beside a table that came with the call, though it had no use for it.
        tasks = task_ids if path is None and prompt_embeddings_table is None else None
        requests = self._requests(input_texts, shared, stop_words_list, bad_words_list, tasks, lora_uids)
        if streaming:
            if output_log_probs or output_context_logits or output_generation_logits:
                raise invalid("INVALID_OPTION", "Streaming returns text only; leave the `output_` switches off.")
            return self._stream(requests, path)
        with self._with_table(requests, path) as requests:
            results = self._served().generate_many(MODEL, requests)
        extras = [
            *([generation.log_probs(results)] if output_log_probs else []),
            *([generation.generation_logits(results)] if output_generation_logits else []),
            *([[result.context_logits for result in results]] if output_context_logits else []),
        ]
        return (generation.texts(results), *extras) if extras else generation.texts(results)

    def add_prompt_table(self, task_name: str, prompt_embeddings_checkpoint_path: FilePath) -> None:
        name, client = adapter_name("task", str(task_name)), self._served()
        if self._repository.has_adapter(name):
            message = f"Task {task_name!r} has already been added. Remove it first, or pick another name."
            raise Error(grpc.StatusCode.ALREADY_EXISTS, "TASK_EXISTS", message)
        path = Path(prompt_embeddings_checkpoint_path)
        try:
            client.put_prompt_table(MODEL, name, path)
        except Error as error:
            if error.reason != "TASK_REQUIRED":
                raise
            client.put_prompt_table(MODEL, name, path, task=task_name)

    def remove_prompt_table(self, task_name: str) -> None:
        self._served().delete_adapter(MODEL, self._table(task_name))

    def unload_engine(self) -> None:
        self.model = None
        self._repository.close()

    def _load(self, with_loras: bool = True) -> None:
        client = self._repository.client
        self.model = client.load(
            MODEL,
            adapters="keep",
            chunked_prefill=self.enable_chunked_context,
            kv_cache_tokens=self.max_tokens_in_paged_kv_cache,
            multi_block_mode=self.multi_block_mode or None,
        )
        self._loras = {}
        for uid, path in enumerate((self.lora_ckpt_list or ()) if with_loras else ()):
            name = adapter_name("lora", os.fspath(Path(path).resolve()))
            self._loras[str(uid)] = client.put_lora(MODEL, name, Path(path)).name
            # For Triton's clients. Another exporter on this folder may have another list, so we do not use this name.
            client.put_lora(MODEL, str(uid), Path(path))

    def _served(self) -> Client:
        if self.model is None:
            message = f"No model is loaded. Export one to {self.model_dir}, with load_model=True."
            raise Error(grpc.StatusCode.FAILED_PRECONDITION, "MODEL_NOT_LOADED", message)
        return self._repository.client

    def _table(self, task: str) -> str:
        name = adapter_name("task", str(task))
        if not self._repository.has_adapter(name):
            raise Error(grpc.StatusCode.NOT_FOUND, "TASK_NOT_FOUND", f"No prompt table was added for task {task!r}.")
        return name

    def _lora(self, uid: str | None) -> str | None:
        if uid is None or str(uid) in ("", "-1"):
            return None
        if str(uid) not in self._loras:
            known = ", ".join(self._loras) or "none (set lora_ckpt_list, and export with use_lora_plugin)"
            raise Error(grpc.StatusCode.NOT_FOUND, "LORA_NOT_FOUND", f"LoRA uid {uid!r} is unknown; loaded: {known}.")
        return self._loras[str(uid)]

    def _requests(
        self,
        prompts: Sequence[str],
        shared: Request,
        stop_words: Words | None,
        bad_words: Words | None,
        task_ids: Sequence[str] | None,
        lora_uids: Sequence[str] | None,
    ) -> list[Request]:
        prompts = [prompts] if isinstance(prompts, str) else prompts
        check_ordered("input_texts", prompts)
        self._served()
        tasks = per_prompt("task_ids", task_ids, len(prompts))
        tables = {task: self._table(task) for task in set(tasks) if task is not None and task != ""}
        columns = {
            "prompt": prompts,
            "stop": words_per_prompt("stop_words_list", stop_words, len(prompts)),
            "bad_words": words_per_prompt("bad_words_list", bad_words, len(prompts)),
            "prompt_table": [None if task is None else tables.get(task) for task in tasks],
            "lora": [self._lora(uid) for uid in per_prompt("lora_uids", lora_uids, len(prompts))],
        }
        rows = (zip(columns, row, strict=True) for row in zip(*columns.values(), strict=True))
        return [shared | {name: value for name, value in row if value or name == "prompt"} for row in rows]

    def _stream(self, requests: list[Request], table: FilePath | None) -> Iterator[list[list[str]]]:
        with self._with_table(requests, table) as requests:
            yield from generation.texts_so_far(self._served(), requests)

    @contextlib.contextmanager
    def _with_table(self, requests: list[Request], path: FilePath | None) -> Iterator[list[Request]]:
        """The requests with a table that lasts for one call."""
        if path is None:
            yield requests
            return
        name = self._served().put_prompt_table(MODEL, f"call-{uuid.uuid4().hex}", Path(path)).name
        try:
            yield [request | {"prompt_table": name} for request in requests]
        finally:
            self._served().delete_adapter(MODEL, name)
