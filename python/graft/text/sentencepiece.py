"""Turns a SentencePiece tokenizer.model into a tokenizers pipeline."""

import importlib
import re
from collections.abc import Collection
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from graft.base.files import damaged
from graft.errors import CheckpointError

SPACE = "\u2581"
# Values of sentencepiece_model.proto's enums.
_NORMAL, _CONTROL, _USER_DEFINED = 1, 3, 4
_UNIGRAM = 1


def metaspace(prepend_scheme: str) -> pre_tokenizers.PreTokenizer:
    return pre_tokenizers.Metaspace(SPACE, prepend_scheme=prepend_scheme, split=False)


def decoder(*, strip_space: bool) -> decoders.Decoder:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if strip_space else steps)


class SentencePieceModel:
    def __init__(self, path: Path) -> None:
        schema = importlib.import_module("sentencepiece.sentencepiece_model_pb2")
        protobuf = importlib.import_module("google.protobuf.message")
        try:
            data = path.read_bytes()
        except OSError as error:
            raise CheckpointError(f"{path}: cannot be read: {error.strerror}.") from error
        try:
            self._proto = schema.ModelProto.FromString(data)
        except protobuf.DecodeError:
            self._proto = schema.ModelProto()
        # The trainer's settings follow the pieces, so a file cut between two pieces lacks them.
        if not self._proto.pieces or not self._proto.HasField("trainer_spec"):
            raise damaged(path, data[:64].decode("latin-1"), "is not a SentencePiece model")
        self._texts: list[str] = [piece.piece for piece in self._proto.pieces]

    def control_tokens(self) -> dict[int, AddedToken]:
        return self._added_tokens(_CONTROL)

    def user_defined_tokens(self) -> dict[int, AddedToken]:
        return self._added_tokens(_USER_DEFINED)

    def special_tokens(self) -> dict[str, str]:
        spec = self._proto.trainer_spec
        ids = {"bos_token": spec.bos_id, "eos_token": spec.eos_id, "unk_token": spec.unk_id}
        return {name: self._texts[i] for name, i in ids.items() if 0 <= i < len(self._texts)}

    def scored_pieces(self) -> list[tuple[str, float]]:
        return list(zip(self._texts, (piece.score for piece in self._proto.pieces), strict=True))

    @property
    def charsmap(self) -> bytes:
        """The compiled rules of its normalizer."""
        return bytes(self._proto.normalizer_spec.precompiled_charsmap)

    def bpe_ranked_by_id(self) -> models.BPE:
        """The model as transformers' Llama class reads it: every piece merges, lowest id first."""
        vocab = {text: i for i, text in enumerate(self._texts)}
        return models.BPE(vocab, merges_of(vocab))

    def native_pipeline(self, renamed: dict[int, str], *, legacy: bool) -> Tokenizer:
        """The model as SentencePiece itself runs it, with its own normalizer and scores."""
        known = set(self._texts)
        for i, text in renamed.items():
            if i < len(self._texts) and text not in known:
                self._texts[i] = text
        whole = sorted((self._texts[i] for i in self._ids(_USER_DEFINED)), key=len, reverse=True)
        dummy_prefix = self._proto.normalizer_spec.add_dummy_prefix
        steps = [metaspace("always" if legacy else "first")] if dummy_prefix else []
        if whole:
            steps.append(pre_tokenizers.Split(Regex("|".join(map(re.escape, whole))), "isolated"))
        backend = Tokenizer(self._scored_model(ignore_merges=bool(whole)))
        backend.normalizer = self._normalizer(legacy)
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
        backend.decoder = decoder(strip_space=dummy_prefix)
        return backend

    def _ids(self, piece_type: int) -> list[int]:
        return [i for i, piece in enumerate(self._proto.pieces) if piece.type == piece_type]

    def _added_tokens(self, piece_type: int) -> dict[int, AddedToken]:
        return {
            i: AddedToken(self._texts[i], normalized=False, special=piece_type == _CONTROL)
            for i in self._ids(piece_type)
        }

    def _scored_model(self, *, ignore_merges: bool) -> models.Model:
        spec = self._proto.trainer_spec
        if spec.model_type == _UNIGRAM:
            return models.Unigram(self.scored_pieces(), spec.unk_id, spec.byte_fallback)
        scores = [piece.score for piece in self._proto.pieces]
        best_first = sorted(self._ids(_NORMAL), key=lambda i: -scores[i])
        return models.BPE(
            {text: i for i, text in enumerate(self._texts)},
            merges_of(dict.fromkeys(self._texts[i] for i in best_first)),
            unk_token=self._texts[spec.unk_id],
            fuse_unk=True,
            byte_fallback=spec.byte_fallback,
            ignore_merges=ignore_merges,
        )

    def _normalizer(self, legacy: bool) -> normalizers.Normalizer:
        spec = self._proto.normalizer_spec
        steps: list[normalizers.Normalizer] = []
        if spec.precompiled_charsmap:
            steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
        if spec.remove_extra_whitespaces:
            steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
        if spec.escape_whitespaces:
            steps.append(normalizers.Replace(" ", SPACE))
        if spec.add_dummy_prefix and legacy:
            # Metaspace adds no prefix to a text that starts with a space, but SentencePiece does.
            steps.append(normalizers.Replace(Regex(rf"\A{SPACE}"), SPACE * 2))
        return normalizers.Sequence(steps)


def merges_of(pieces: Collection[str]) -> list[tuple[str, str]]:
    """Every way to join two pieces into a third, in the order of the results."""
    return [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]
