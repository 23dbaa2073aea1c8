; A work-stealing thread pool. pool.py fills in the words that start with a dollar sign.
;
; A job is cut into chunks, and each thread gets a share of neighbouring ones: `first << 32 | end`. So a thread meets
; the same part of each tensor in kernel after kernel. It takes half of what is left from the front, again and again,
; then does the same from the back of the others' shares. The job cannot end or change until each chunk that was taken
; is counted as done. A caller that finds the pool busy runs its whole loop itself.
;
; A second pool has no workers of its own. It opens a parallel region of the host's OpenMP runtime for each job, so that
; a library such as torch and refcomp never have two sets of threads that spin on the same cores.

target triple = "$triple"
@refcomp_pool = global [$size x i8] zeroinitializer, align 128
@refcomp_guest = global [$size x i8] zeroinitializer, align 128
$modes

; Its fields are named in pool.py. The gaps give each word that threads fight over a cache line of its own.
%Pool = type { i64, [15 x i64], i64, [15 x i64], ptr, ptr, i64, i64, i64, i64, i64, i64, ptr, ptr, [6 x i64],
  [16 x i64], [16 x i64], [1024 x [16 x i64]] }

declare i32 @sched_yield()
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)

; How many chunks a share still holds.
define internal i64 @left(i64 %share) {
  %first = lshr i64 %share, 32
  %end = and i64 %share, 4294967295
  %result = sub i64 %end, %first
  ret i64 %result
}

; Waits a moment, and now and then lets another thread have the core.
define internal void @relax(i32 %turn) {
  $pause
  %phase = and i32 %turn, 31
  %due = icmp eq i32 %phase, 31
  br i1 %due, label %yield, label %end
yield:
  call i32 @sched_yield()
  br label %end
end:
  ret void
}

; The first iteration of a chunk. The first `extent % chunks` chunks are one longer than the rest.
define internal i64 @boundary(i64 %chunk, i64 %extent, i64 %chunks) {
  %size = udiv i64 %extent, %chunks
  %longer = urem i64 %extent, %chunks
  %even = mul i64 %size, %chunk
  %extra = call i64 @llvm.umin(i64 %chunk, i64 %longer)
  %result = add i64 %even, %extra
  ret i64 %result
}

; Runs chunks until none is left, and says whether there were any. A worker joins a job only through its own share.
define internal i1 @help(ptr %pool, i64 %thread) {
start:
  $fields
  br label %look
look:
  %owner = phi i64 [%thread, %start], [%owner, %claim], [%owner, %run], [%following, %move]
  %count = phi i64 [0, %start], [%count, %claim], [%more, %run], [%count, %move]
  %share = getelementptr [16 x i64], ptr %shares, i64 %owner
  %seen = load atomic i64, ptr %share acquire, align 8
  %left = call i64 @left(i64 %seen)
  %empty = icmp eq i64 %left, 0
  br i1 %empty, label %spent, label %claim
claim:
  %kept = lshr i64 %left, 1
  %taken = sub i64 %left, %kept
  %own = icmp eq i64 %owner, %thread
  %advance = shl i64 %taken, 32
  %retreat = sub i64 0, %taken
  %change = select i1 %own, i64 %advance, i64 %retreat
  %rest = add i64 %seen, %change
  %swap = cmpxchg ptr %share, i64 %seen, i64 %rest acq_rel acquire
  %won = extractvalue { i64, i1 } %swap, 1
  br i1 %won, label %run, label %look
run:
  %f = load ptr, ptr %task
  %t = load ptr, ptr %table
  %n = load i64, ptr %extent
  %c = load i64, ptr %chunks
  %front = lshr i64 %seen, 32
  %skipped = select i1 %own, i64 0, i64 %kept
  %chunk = add i64 %front, %skipped
  %next = add i64 %chunk, %taken
  %begin = call i64 @boundary(i64 %chunk, i64 %n, i64 %c)
  %end = call i64 @boundary(i64 %next, i64 %n, i64 %c)
  call void %f(ptr %t, i64 %begin, i64 %end, i64 %thread)
  %more = add i64 %count, %taken
  br label %look
spent:
  %stranger = icmp ne i64 %thread, 0
  %idle = icmp eq i64 %count, 0
  %outside = and i1 %stranger, %idle
  br i1 %outside, label %none, label %move
move:
  %all = load i64, ptr %team
  %after = add i64 %owner, 1
  %following = urem i64 %after, %all
  %round = icmp eq i64 %following, %thread
  br i1 %round, label %finish, label %look
finish:
  atomicrmw add ptr %done, i64 %count release
  ret i1 true
none:
  ret i1 false
}

; Polls for work, and sleeps after a while without any. It counts itself a sleeper before it looks at its share for
; the last time, and a caller deals the shares before it counts the sleepers: so one of the two sees the other.
define internal ptr @worker(ptr %pool) {
start:
  $fields
  %before = atomicrmw add ptr %started, i64 1 monotonic
  %thread = add i64 %before, 1
  %share = getelementptr [16 x i64], ptr %shares, i64 %thread
  br label %poll
poll:
  %idle = phi i32 [0, %start], [0, %poll], [%longer, %spin], [0, %wake]
  %helped = call i1 @help(ptr %pool, i64 %thread)
  br i1 %helped, label %poll, label %spin
spin:
  call void @relax(i32 %idle)
  %longer = add i32 %idle, 1
  %patient = icmp ult i32 %idle, 32768
  br i1 %patient, label %poll, label %rest
rest:
  call i32 @pthread_mutex_lock(ptr %mutex)
  atomicrmw add ptr %sleepers, i64 1 seq_cst
  fence seq_cst
  %seen = load atomic i64, ptr %share monotonic, align 8
  %left = call i64 @left(i64 %seen)
  %empty = icmp eq i64 %left, 0
  br i1 %empty, label %sleep, label %wake
sleep:
  call i32 @pthread_cond_wait(ptr %signal, ptr %mutex)
  br label %wake
wake:
  atomicrmw sub ptr %sleepers, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %poll
}

define internal i32 @help_as_member(ptr %pool) {
  $fields
  %ask = load ptr, ptr %rank
  %number = call i32 %ask()
  %thread = zext i32 %number to i64
  call i1 @help(ptr %pool, i64 %thread)
  ret i32 0
}

; What each thread of an OpenMP team runs. Its floating-point modes are the host's.
define internal void @member(ptr %pool) {
  call i32 @run_in_default_modes(ptr @help_as_member, ptr %pool)
  ret void
}

; Runs `f(t, begin, end, thread)` over the iterations up to n, on at most `wanted` threads. The caller is thread 0.
define void @refcomp_parallel(ptr %pool, ptr %f, ptr %t, i64 %n, i64 %wanted) {
  $fields
  %handle = alloca ptr
  %open = load ptr, ptr %region
  %hosted = icmp ne ptr %open, null
  %threads = call i64 @llvm.smin(i64 %n, i64 %wanted)
  %several = icmp sgt i64 %threads, 1
  br i1 %several, label %enter, label %alone
enter:
  %taken = atomicrmw xchg ptr %busy, i64 1 acquire
  %free = icmp eq i64 %taken, 0
  br i1 %free, label %choose, label %alone
choose:
  br i1 %hosted, label %post, label %staff
alone:
  call void %f(ptr %t, i64 0, i64 %n, i64 0)
  ret void
staff:
  %workers = load i64, ptr %hired
  %hands = add i64 %workers, 1
  %short = icmp ult i64 %hands, %wanted
  br i1 %short, label %hire, label %post
hire:  ; if the system refuses a thread, the others take its shares
  call i32 @pthread_create(ptr %handle, ptr null, ptr @worker, ptr %pool)
  store i64 %hands, ptr %hired
  br label %staff
post:
  %most = mul i64 %threads, 32
  %c = call i64 @llvm.umin(i64 %n, i64 %most)
  store ptr %f, ptr %task
  store ptr %t, ptr %table
  store i64 %n, ptr %extent
  store i64 %c, ptr %chunks
  store i64 %threads, ptr %team
  store atomic i64 0, ptr %done monotonic, align 8
  br label %deal
deal:
  %owner = phi i64 [0, %post], [%next, %deal]
  %first = phi i64 [0, %post], [%end, %deal]
  %next = add i64 %owner, 1
  %end = call i64 @boundary(i64 %next, i64 %c, i64 %threads)
  %high = shl i64 %first, 32
  %offer = or i64 %high, %end
  %share = getelementptr [16 x i64], ptr %shares, i64 %owner
  store atomic i64 %offer, ptr %share release, align 8
  %dealt = icmp eq i64 %next, %threads
  br i1 %dealt, label %start, label %deal
start:
  br i1 %hosted, label %fork, label %call
fork:  ; with the whole team even for a short loop, since libgomp ends the threads that a region leaves out
  %members = trunc i64 %wanted to i32
  call void %open(ptr @member, ptr %pool, i32 %members, i32 0)
  br label %leave
call:
  fence seq_cst
  %asleep = load atomic i64, ptr %sleepers monotonic, align 8
  %awake = icmp eq i64 %asleep, 0
  br i1 %awake, label %work, label %rouse
rouse:  ; with the mutex free, each sleeper is within its wait, and cannot miss the broadcast
  call i32 @pthread_mutex_lock(ptr %mutex)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_broadcast(ptr %signal)
  br label %work
work:
  call i1 @help(ptr %pool, i64 0)
  br label %check
check:
  %turn = phi i32 [0, %work], [%later, %spin]
  %finished = load atomic i64, ptr %done acquire, align 8
  %all = icmp eq i64 %finished, %c
  br i1 %all, label %leave, label %spin
spin:
  call void @relax(i32 %turn)
  %later = add i32 %turn, 1
  br label %check
leave:
  store atomic i64 0, ptr %busy release, align 8
  ret void
}

; Also run in a forked child, which has none of the workers.
define void @refcomp_reset(ptr %pool) {
  $fields
  call void @llvm.memset(ptr %pool, i8 0, i64 $size, i1 false)
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %signal, ptr null)
  ret void
}

; Has a pool use OpenMP's GOMP_parallel and omp_get_thread_num, until it is reset.
define void @refcomp_host(ptr %pool, ptr %parallel, ptr %thread.num) {
  $fields
  store ptr %thread.num, ptr %rank
  store ptr %parallel, ptr %region
  ret void
}
