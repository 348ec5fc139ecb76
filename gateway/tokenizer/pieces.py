"""The table that maps every token id to its bytes, which the gateway uses to decode.

The tokenizer's own streaming decoder can leak prompt text, fail on half a character and take
quadratic time. A table has none of those problems, and is verified against the tokenizer at start.
"""

import re

from gateway.tokenizer.encoder import Encoder

# Byte-level BPE writes a printable byte as itself, and the others as U+0100 onwards.
PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
UNPRINTABLE = sorted(set(range(256)) - set(PRINTABLE))
BYTE_OF = {chr(b): b for b in PRINTABLE} | {chr(256 + n): b for n, b in enumerate(UNPRINTABLE)}
FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def piece_table(encoder: Encoder) -> list[bytes]:
    """The bytes of each token, indexed by token id."""
    vocabulary = encoder.vocabulary()
    byte_level = "ByteLevel" in str(encoder.stage("decoder"))
    spell = _byte_level_piece if byte_level else _sentencepiece_piece
    table = [b""] * (max(vocabulary.values()) + 1)
    for token, token_id in vocabulary.items():
        table[token_id] = spell(token)
    for token_id in encoder.special_ids:
        table[token_id] = encoder.added_tokens[token_id].encode()
    return table


def _byte_level_piece(token: str) -> bytes:
    try:
        return bytes([BYTE_OF[character] for character in token])
    except KeyError:  # Added tokens are stored as plain text, not in the byte-level alphabet.
        return token.encode()


def _sentencepiece_piece(token: str) -> bytes:
    if byte := FALLBACK_BYTE.fullmatch(token):
        return bytes.fromhex(byte[1])
    return token.replace("▁", " ").encode()


def table_error(table: list[bytes], encoder: Encoder) -> str | None:
    """An error message if the table decodes any id differently from the tokenizer, else None."""
    special = encoder.special_ids
    ids = [token_id for token_id, piece in enumerate(table) if piece and token_id not in special]
    # Decoders drop a text's leading space, so each id is decoded after a fixed first token.
    anchor = next((i for i in ids if len(table[i]) > 1 and table[i].isalpha()), ids[0])
    [lead] = encoder.decode([[anchor]])
    for token_id, text in zip(ids, encoder.decode([[anchor, i] for i in ids]), strict=True):
        if text != lead + table[token_id].decode(errors="replace"):
            return (
                "This tokenizer cannot be streamed, because it does not decode a sequence by "
                f"joining each token's bytes (id {token_id} decodes as "
                f"{text.removeprefix(lead)!r}): use a byte-level BPE or a SentencePiece tokenizer."
            )
    return None
