"""Arrays and tensors as chunks of rows, so that a replay buffer is never in memory twice, nor its unused end stored."""

import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

CHUNK_BYTES = 64 << 20
type Array = np.ndarray | Tensor


def split_into_chunks(rows: Array) -> list[Tensor]:
    """The rows up to the last that is not all zeros, in at least one chunk. The chunks share the rows' memory."""
    chunk_length = max(1, CHUNK_BYTES // max(1, rows[:1].nbytes))
    chunks = [to_cpu_tensor(rows[start : start + chunk_length]) for start in range(0, len(rows), chunk_length)]
    while chunks and not view_as_bytes(chunks[-1]).max(initial=0):
        chunks.pop()
    if chunks:
        chunks[-1] = chunks[-1][: np.flatnonzero(view_as_bytes(chunks[-1]).max(axis=1))[-1] + 1]
    # For a plain view, torch.save would write the whole underlying storage.
    return [torch.from_dlpack(chunk) for chunk in chunks] or [to_cpu_tensor(rows[:0]).clone()]


def to_cpu_tensor(rows: Array) -> Tensor:
    if isinstance(rows, np.ndarray):
        return torch.from_numpy(np.require(rows, requirements=["C", "W"]))
    return rows.detach().cpu().contiguous()


def view_as_bytes(chunk: Tensor) -> np.ndarray:
    """uint8 [row count, bytes per row]."""
    if not chunk.numel():
        return np.zeros((0, 0), np.uint8)
    return chunk.as_strided((chunk.numel(),), (1,)).view(torch.uint8).numpy().reshape(len(chunk), -1)


def view_as_rows(array: Array) -> Any:
    return array if array.ndim else array[None]


def serialize_array(array: Array) -> dict[str, Any]:
    return {"chunks": split_into_chunks(view_as_rows(array)), "shape": tuple(array.shape)}


def compute_checksum(node: dict[str, Any]) -> str:
    """Ignores the number of unused rows, which may depend on total_timesteps."""
    checksum = 0
    for chunk in node["chunks"]:
        checksum = zlib.crc32(view_as_bytes(chunk).reshape(-1).data, checksum)
    return f"{node['chunks'][0].dtype} {node['shape'][1:]} {checksum}"


def promote_dtype(node: dict[str, Any], fresh_node: dict[str, Any]) -> None:
    """Converts the stored chunks if the code now uses a wider dtype, as float rewards in place of integers."""
    stored_dtype = node["chunks"][0].dtype
    dtype = fresh_node["chunks"][0].dtype
    if dtype != stored_dtype and torch.promote_types(stored_dtype, dtype) == dtype:
        node["chunks"] = [chunk.to(dtype) for chunk in node["chunks"]]


def can_load_into(array: Array, node: dict[str, Any]) -> bool:
    """Whether array has the stored shape and dtype, or is an empty buffer with room for the stored rows."""
    rows = view_as_rows(array)
    if rows.shape[1:] != node["shape"][1:] or array.ndim != len(node["shape"]):
        return False
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        return False
    if to_cpu_tensor(rows[:0]).dtype != node["chunks"][0].dtype:
        return False
    if array.shape == node["shape"]:
        return True
    return len(array) >= sum(map(len, node["chunks"])) and not len(split_into_chunks(array)[0])


@torch.no_grad()
def load_into(array: Array, node: dict[str, Any]) -> None:
    """Takes the chunks out of the node, and frees each as it is copied."""
    rows = view_as_rows(array)
    rows[: sum(map(len, split_into_chunks(rows)))] = 0  # pages that are never written take no memory
    start = 0
    while node["chunks"]:
        chunk = node["chunks"].pop(0)
        rows[start : start + len(chunk)] = chunk.numpy() if isinstance(rows, np.ndarray) else chunk
        start += len(chunk)
