"""The threads that run parallel loops: one pool for the process, written in LLVM IR."""

from __future__ import annotations

import ctypes
import os
import threading
from functools import cache

from refcomp.jit_cpu import native
from refcomp.jit_cpu.target import host

_STATE_BYTES = 1024

# The ticket is `threads << 32 | unclaimed chunks`. Whoever lowers it by one owns a chunk, and the job cannot end or
# change until that chunk is counted as done. A caller that finds the pool busy runs its whole loop itself.
_SOURCE = """
%Pool = type {{ i64, [7 x i64], i64, [7 x i64], ptr, ptr, i64, i64, i64, i64, i64, [16 x i64], [16 x i64] }}

declare i32 @sched_yield()
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)

define internal i1 @offers(i64 %ticket, i64 %thread) {{
  %threads = lshr i64 %ticket, 32
  %left = trunc i64 %ticket to i32
  %invited = icmp ult i64 %thread, %threads
  %some = icmp ne i32 %left, 0
  %result = and i1 %invited, %some
  ret i1 %result
}}

define internal i64 @boundary(i64 %chunk, i64 %extent, i64 %chunks) {{
  %size = udiv i64 %extent, %chunks
  %longer = urem i64 %extent, %chunks
  %even = mul i64 %size, %chunk
  %extra = call i64 @llvm.umin(i64 %chunk, i64 %longer)
  %result = add i64 %even, %extra
  ret i64 %result
}}

; Runs one chunk if there is one for this thread, and says whether there was.
define internal i1 @help(ptr %pool, i64 %thread) {{
{fields}
  br label %look
look:
  %seen = load atomic i64, ptr %ticket seq_cst, align 8
  %offered = call i1 @offers(i64 %seen, i64 %thread)
  br i1 %offered, label %claim, label %none
claim:
  %lowered = sub i64 %seen, 1
  %swap = cmpxchg ptr %ticket, i64 %seen, i64 %lowered seq_cst seq_cst
  %won = extractvalue {{ i64, i1 }} %swap, 1
  br i1 %won, label %run, label %look
run:
  %f = load ptr, ptr %task
  %t = load ptr, ptr %table
  %n = load i64, ptr %extent
  %c = load i64, ptr %chunks
  %left = and i64 %seen, 4294967295
  %chunk = sub i64 %c, %left
  %next = add i64 %chunk, 1
  %begin = call i64 @boundary(i64 %chunk, i64 %n, i64 %c)
  %end = call i64 @boundary(i64 %next, i64 %n, i64 %c)
  call void %f(ptr %t, i64 %begin, i64 %end, i64 %thread)
  atomicrmw add ptr %done, i64 1 release
  ret i1 true
none:
  ret i1 false
}}

define internal ptr @worker(ptr %pool) {{
start:
{fields}
  %before = atomicrmw add ptr %started, i64 1 monotonic
  %thread = add i64 %before, 1
  br label %poll
poll:
  %idle = phi i32 [0, %start], [0, %poll], [%longer, %spin], [0, %wake]
  %helped = call i1 @help(ptr %pool, i64 %thread)
  br i1 %helped, label %poll, label %spin
spin:
  call i32 @sched_yield()
  %longer = add i32 %idle, 1
  %patient = icmp ult i32 %idle, 1000
  br i1 %patient, label %poll, label %rest
rest:
  call i32 @pthread_mutex_lock(ptr %mutex)
  atomicrmw add ptr %sleepers, i64 1 seq_cst
  %seen = load atomic i64, ptr %ticket seq_cst, align 8
  %offered = call i1 @offers(i64 %seen, i64 %thread)
  br i1 %offered, label %wake, label %sleep
sleep:
  call i32 @pthread_cond_wait(ptr %signal, ptr %mutex)
  br label %wake
wake:
  atomicrmw sub ptr %sleepers, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %poll
}}

define void @refcomp_parallel(ptr %pool, ptr %f, ptr %t, i64 %n, i64 %threads) {{
{fields}
  %several = icmp sgt i64 %n, 1
  br i1 %several, label %enter, label %alone
enter:
  %taken = atomicrmw xchg ptr %busy, i64 1 acquire
  %free = icmp eq i64 %taken, 0
  br i1 %free, label %post, label %alone
alone:
  call void %f(ptr %t, i64 0, i64 %n, i64 0)
  ret void
post:
  %most = mul i64 %threads, 16
  %c = call i64 @llvm.umin(i64 %n, i64 %most)
  store ptr %f, ptr %task
  store ptr %t, ptr %table
  store i64 %n, ptr %extent
  store i64 %c, ptr %chunks
  store atomic i64 0, ptr %done monotonic, align 8
  %high = shl i64 %threads, 32
  %offer = or i64 %high, %c
  store atomic i64 %offer, ptr %ticket seq_cst, align 8
  %asleep = load atomic i64, ptr %sleepers seq_cst, align 8
  %awake = icmp eq i64 %asleep, 0
  br i1 %awake, label %work, label %rouse
rouse:
  call i32 @pthread_mutex_lock(ptr %mutex)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_broadcast(ptr %signal)
  br label %work
work:
  %helped = call i1 @help(ptr %pool, i64 0)
  br i1 %helped, label %work, label %check
check:
  %finished = load atomic i64, ptr %done acquire, align 8
  %all = icmp eq i64 %finished, %c
  br i1 %all, label %leave, label %spin
spin:
  call i32 @sched_yield()
  br label %check
leave:
  store atomic i64 0, ptr %busy release, align 8
  ret void
}}

define void @refcomp_reset(ptr %pool) {{
{fields}
  call void @llvm.memset(ptr %pool, i8 0, i64 {size}, i1 false)
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %signal, ptr null)
  ret void
}}

define i32 @refcomp_start_worker(ptr %pool) {{
  %handle = alloca ptr
  %error = call i32 @pthread_create(ptr %handle, ptr null, ptr @worker, ptr %pool)
  ret i32 %error
}}
"""
_FIELDS = "ticket gap done gap2 task table extent chunks busy sleepers started mutex signal"


def usable_cores() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Pool:
    """Workers start when first needed and never end, so their code and state are never freed."""

    def __init__(self) -> None:
        fields = [f"  %{x} = getelementptr %Pool, ptr %pool, i32 0, i32 {at}" for at, x in enumerate(_FIELDS.split())]
        source = f'target triple = "{host().triple}"\n' + _SOURCE.format(fields="\n".join(fields), size=_STATE_BYTES)
        source += f"@refcomp_pool = global [{_STATE_BYTES} x i8] zeroinitializer, align 64\n"
        exports = ("refcomp_pool", "refcomp_parallel", "refcomp_reset", "refcomp_start_worker")
        symbols = native.Library(native.compile_object(source, host()), exports, {}).symbols
        symbols.detach()
        self.state, self.dispatch, reset, start = (symbols[name] for name in exports)
        self._reset = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(reset)
        self._start = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(start)
        self._forget_workers()
        os.register_at_fork(after_in_child=self._forget_workers)

    def _forget_workers(self) -> None:
        self._reset(self.state)
        self._lock = threading.Lock()
        self._threads = 1

    def grow(self, threads: int) -> None:
        """Have `threads` threads, the caller's included. If the system gives fewer, those do all the work."""
        if self._threads < threads:
            with self._lock:
                while self._threads < threads:
                    self._threads = threads if self._start(self.state) else self._threads + 1


@cache
def pool() -> Pool:
    return Pool()
