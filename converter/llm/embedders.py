"""Converts an embedding model, which gives a vector for a text."""

from __future__ import annotations

import functools
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, normalizers

from onnx2mnn.converter.accuracy.criteria import VECTOR_ERROR
from onnx2mnn.converter.llm.chat.helpers import quote_text
from onnx2mnn.converter.llm.folder import EngineFolder, choose_runtime_settings, is_quantised
from onnx2mnn.converter.llm.job import Converted, FolderJob
from onnx2mnn.converter.llm.sentence_modules import MODULES, SentenceModules, read_sentence_modules
from onnx2mnn.converter.llm.text_side import check_vocabulary, describe_tokenizer_fault
from onnx2mnn.converter.llm.tokenizer.writer import EngineTokenizer
from onnx2mnn.converter.llm.unsupported import NoEquivalent
from onnx2mnn.converter.llm.verification.embedders import verify_embedder
from onnx2mnn.converter.load import load
from onnx2mnn.errors import Problem, RefusedError, printable
from onnx2mnn.transforms.ir import ops
from onnx2mnn.transforms.llm.embedder_interface import VECTOR, EmbedderInterface, Truncation

_LONGEST_SAMPLE = 512
_WITH_MODULES = "export it with its modules: optimum-cli export onnx --library-name sentence_transformers"


def convert_embedder(job: FolderJob, folder: EngineFolder) -> Converted:
    """Fill the folder with an embedding model."""
    source, modules = job.source, read_sentence_modules(job.source)
    job.progress("writing the tokenizer")
    tokenizer, template = _convert_tokenizer(job, modules)
    if modules.others and not _has_vector(source.model):
        cause = f"{MODULES} lists {modules.others}, and only pooling and normalising are added to the ONNX model"
        raise RefusedError(printable(source.model), [Problem("attribute", cause, _WITH_MODULES)])
    embedder = EmbedderInterface(source.sizes, modules.pooling, Truncation(modules.longest, len(tokenizer.suffix)))
    program = job.prepare(source.model, embedder)
    check_vocabulary(source, embedder.embedding.table.shape[0], job.notes)
    layers = sum(isinstance(op.prim, ops.Softmax) for op in program.graph.ops)
    plan, _ = job.calibrate(program, embedder.plan, embedder.make_prompt, modules.longest)
    prompts = job.make_short_prompts(modules.longest)
    prompts.append(np.resize(np.concatenate(prompts), min(modules.longest, _LONGEST_SAMPLE)))
    compiled = job.compile(program, plan, list(map(embedder.make_prompt, prompts)), VECTOR_ERROR)
    folder.config |= choose_runtime_settings(compiled)
    folder.add_model(compiled, embedder.embedding, job.notes)
    folder.add_text_side(tokenizer.encode([]), template)
    verify = functools.partial(verify_embedder, source, job.providers, modules, is_quantised(compiled.net))
    return Converted("embedder", layers, verify)


def _convert_tokenizer(job: FolderJob, modules: SentenceModules) -> tuple[EngineTokenizer, str]:
    """Return the tokenizer, and the template that writes the prompt before a text and the special tokens after it."""
    library = Tokenizer.from_str(job.source.tokenizer.to_str())
    if modules.lowers:
        library.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [library.normalizer])])
    try:
        tokenizer = EngineTokenizer(library, 0, functools.partial(job.notes.add, "llm"), only_encodes=True)
        suffix = "".join(library.id_to_token(token) or "" for token in tokenizer.suffix)
        if library.encode(f"a{suffix}").ids != [*library.encode("a").ids, *tokenizer.suffix]:
            raise NoEquivalent("the post-processor, which adds tokens that no text spells,")
    except NoEquivalent as fault:
        raise RefusedError(printable(job.source.model), [describe_tokenizer_fault(fault)]) from None
    text = f"{{{{ {quote_text(modules.prompt)} ~ message.content ~ {quote_text(suffix)} }}}}"
    return tokenizer, f"{{% for message in messages %}}{{% if loop.last %}}{text}{{% endif %}}{{% endfor %}}"


def _has_vector(path: Path) -> bool:
    with load(path) as model:
        return any(output.name == VECTOR for output in model.proto.graph.output)
