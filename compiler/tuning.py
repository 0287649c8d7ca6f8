"""The thresholds and cost figures by which the compiler chooses between forms of code. None changes a result's meaning.

Each comment ends with what `benchmarks/thresholds.py` found on the workloads of `benchmarks/`, on two AVX-512 cores of
an AMD EPYC. "[a 1.3 | b 0.9]" says that workload a takes 1.3 times as long with the figure halved, and b 0.9 times with
it doubled, these being the ones that move most. A dash means that no workload's code changes, so "[- | -]" marks a
judgement that they do not test. A repeat can differ by a factor of 1.5: a smaller ratio shows only where a figure acts.
"""


# The cost model, which ranks what is worth computing twice

CALL_SECONDS = 5e-7  # Of one NumPy call [- | -]
BYTES_PER_SECOND = 3e10  # Through memory [- | -]
FLOPS_PER_SECOND = 3e11  # For items of one byte: divide by the item size [- | -]
TYPICAL_SIZE = 1024  # What a named size is taken to be, unless it has a bound [- | -]

# Tracing and derivatives

# A captured array this large becomes an input, as comparing it would cost more than folding saves [- | -]
HIDDEN_INPUT_BYTES = 1 << 16
DROPPED_EXAMPLE_BYTES = 1024  # An example this large is not kept in each state while it is being filled [- | -]
SMALL_PART = 4  # A slice is small if its array is this many times larger [- | -]
CONSTANT_BASIS_ROWS = 16  # Up to this, a Jacobian's basis is a constant [- | -]
CONSTANT_SEEDS = 64  # Up to this many colours, the directions of a sparse Jacobian are a constant [- | -]
# Reverse mode sees through ties and runs a user's rule as written, which is worth this many times the rows [- | -]
REVERSE_MODE_WORTH = 4
LONG_SUM = 1 << 13  # Past this many terms, a gradient's running total in float32 is kept in float64 [- | -]

# Passes

FOLDED_ELEMENTS = 1024  # A larger constant is made only from constants at least as large [- | -]
DEEPEST_REWRITE = 24  # Rules that make nodes call rules in turn; past this depth a node is left as it is [- | -]
LARGEST_POWER = 16  # The largest that is written as products [- | -]
LONGEST_POWER_TABLE = 512  # The largest in a table of them, whose rounding error grows with the exponent [- | -]
SPLIT_SUM_ELEMENTS = 1 << 16  # From here, a sum over axes that lie apart is done in two [- | -]
WRITES_LOOKED_PAST = 16  # By a read, for the write that it reads [- | -]
FEWEST_ROWS = 4  # Stacked rows of one array that are worth a slice [- | -]
FURTHEST_SHIFT = 32  # Nodes that may depend on a softmax's shift before it cancels [- | -]
REGROUPED_ELEMENTS = 1 << 13  # From here, regrouping pays for the finiteness test that guards it [- | -]
# Past these, a sum of products in float32 stays a sum, which is more accurate: along the last axis, and along others
LONG_SINGLE_DOT = 1 << 18  # [- | -]
LONG_STRIDED_DOT = 1 << 15  # [- | -]
MOST_FACTORS = 12  # In a product that is put off [- | -]
MOST_SUMS = 2  # That may each redo a product, so that it is never stored [lennard_jones 1.1 | -]
SHORT_AXIS = 32  # An inner axis up to this length is worth moving outward [softmax_regression 1.2 | contrastive 1.1]
C_SHORT_AXIS = 7  # The same in C: shorter than a vector [gaussian_process 1.0 | -]
LONGER_AXIS = 8  # Times the short axis, for another to be worth having innermost [- | -]
LAID_OUT_ELEMENTS = 1 << 13  # A smaller array keeps its layout [- | -]

# Loops

FEWEST_STEPS = 8  # A shorter loop reads better, and runs no slower, as it is [- | -]
SELECTED_STEPS = 4  # Comparisons that are cheaper to make than to skip [- | -]
BOXED_BYTES = 1024  # A larger array is kept only by the steps whose arm needs it [- | -]
C_SMALL_ELEMENTS = 1  # A reverse loop makes an array this small again, where that thins its tape [- | -]
UNDONE_READS = 16  # A loop tapes what it overwrites if it reads this many times more of the array [- | -]
C_THIN_STEPS = 2048  # The tape of a shorter loop stays in cache, and is quicker to read than to make again [- | -]
LONGEST_TAIL = 16  # Of a list's last items, that a loop which appends to it may read [- | -]
CONSTANT_LOOP_SECONDS = 0.01  # A loop over constants that would take longer is traced, and runs in each call [- | -]
MOST_EXACT_STEPS = 2000  # Up to here, a loop that multiplies a Python int is unrolled, so that it stays exact [- | -]
FEWEST_SPREAD = 32  # Steps from which a loop's independent work is done on whole arrays [- | -]
SPREAD_ROW = 1 << 12  # The most elements in one step's value, for that [- | -]
SPREAD_ELEMENTS = 1 << 25  # And in all the steps' [- | -]
C_SELECTED_COST = 40  # Additions' worth of work in two arms, up to which vectors run both [- | -]
CHECKED_TAPE_BYTES = 1 << 28  # A larger tape is held against the machine's memory first [- | -]
C_POLLED_SECONDS = 0.05  # A loop that may take longer looks for Ctrl-C [- | -]
UNKNOWN_STEPS = 10**9  # What a budget must allow for, where only a call knows how long a loop is [- | -]
SNAPSHOT_BYTES = 512  # A smaller array that only some steps append gets a row in every step [- | -]
LONGEST_LAG = 4  # How many iterations back a step may read [- | -]
STACKED_ELEMENTS = 64  # Separate values that the steps read in turn are stacked if they are no larger [- | -]
WASTED_BYTES = 1 << 24  # That may go to stacking rows which are never read [- | -]
C_THINNED_TAPE_BYTES = 1 << 16  # A smaller tape stays in cache [hmm 1.0 | sinkhorn 1.0]
C_REDONE_STEPS = 12  # Cheap ops that a reverse loop may repeat to save a row of tape [diffusion 1.1 | -]

# Solvers
SOLVER_PASSES = 1000  # Over its inputs and results, that a solver is taken to cost [- | -]
DENSE_UNKNOWNS = 1000  # Up to this many, a solution's derivative factorises the Jacobian rather than iterates [- | -]
DENSE_JACOBIAN_BYTES = 1 << 27  # Unless a value on the way to that Jacobian would be larger [- | -]
SPARSE_UNKNOWNS = 48  # From here, a solver looks for the pattern of its Jacobian [- | -]
SPARSE_ROW = 200  # Entries, on average, up to which it makes use of that [- | -]
BAND_PRODUCTS = 5_000_000  # Unknowns times a band's width squared, past which SuperLU is quicker [- | -]
AMPLE_SOLVER_STEPS = 2048  # Once a budget has room for these, most of the rest goes to checkpoints [- | -]
MOST_DIAGONALS = 32  # Of a sparse matrix that an iterative solver multiplies by slices [- | -]

# Memory budgets

MOST_STAGES = 132  # That a forward pass is cut into. Planning takes their cube [- | -]
MEMORY_LEVELS = 384  # In the planner's table [- | -]
HEADROOM = 1.25  # The table's estimates run high, so it is filled this far past the budget [- | -]
TRIMMED_NODES = 160  # Each step of trimming goes over the whole graph, so only small ones are trimmed [- | -]
TRIM_STEPS = 32  # Values that trimming drops, at most [- | -]
EVICTING_RUNS = 8  # For each limit [- | -]
MOST_REPEATS = 8  # Times its length that evicting may make a graph [- | -]
TRIM_TRIES = 6  # Of the cheapest values to drop, in each step [- | -]

# The NumPy back end

FUSED_BYTES = 1 << 20  # Arrays that no longer fit in a core's own cache [gaussian_process 0.8 | poisson 1.6]
BLOCK_BYTES = 1 << 18  # Of the largest array in a block of a region [convnet 1.3 | convnet 1.5]
BLOCK_MATRIX_BYTES = 1 << 14  # The largest matrix that each block may be multiplied by [- | convnet 1.1]
SHORTEST_RUN = 256  # Elements in a block, where the axis that is cut is the innermost [gmm 1.3 | gmm 0.8]
# From here, an array gets a statement of its own, so that the next can overwrite it [transformer 1.4 | lstm in 1MiB
# 1.1]
STATEMENT_BYTES = 1 << 14
LONGEST_EXPRESSION = 6  # In operations [gaussian_process 1.1 | gravity 1.1]
DELETED_BYTES = 1 << 15  # Dead arrays are deleted when they come to this [- | diffusion 1.1, on an Intel Xeon]
MOST_NAMED_SCALARS = 1000  # In longer scalar code, names are used again, or every value would live until the return
ROW_OPERAND_BYTES = 1 << 16  # From here, `maximum` gets a row in place of a scalar, for NumPy's vector code [- | -]
FLOAT_OPERATIONS = 48  # Scalar operations from which a function works on Python floats [hierarchical 1.0 | -]
# Up to here NumPy does not sum pairwise either, so einsum is as accurate [transformer 1.0 | batch_norm 1.0]
SHORT_ROW = 128
MANY_ROWS = 64  # From here, einsum sums short rows faster than `sum` [mlp_small 1.1 | -]
LONG_DOT = 48  # Below this, einsum's loop beats one BLAS call for each row [- | contrastive 1.0]
FEW_PRODUCTS = 1024  # For fewer, einsum's start-up costs more than that [- | gravity 0.7]
QUICKLY_SORTED = 256  # From this length, a stable sort first looks for ties [- | -]
GRIDDED_SEARCHES = 1 << 13  # From this many, `searchsorted` starts with guesses [- | -]
OUTER_ELEMENTS = 1 << 14  # From here, a sum of outer products is one matrix product [- | -]
THREADED_PRODUCTS = 10_000  # From here, BLAS wakes its threads [- | -]

# The C back end

C_LONGEST_GRAPH = 20_000  # Past this many operations the C compiler would take minutes, so they go in a table [- | -]
C_PART_CALLS = 1000  # In the C of the nests, for each further compiler that shares a build [- | -]
C_OPS_PER_SECOND = 4e9  # Vector instructions on one core [factorisation 1.5 | logistic 1.8]
# Additions' worth of work that a reader may repeat to save storing a value [mlp_large 0.6 | curve_fit 0.8]
C_MOST_REDONE = 6
C_DEEPEST_VIEW = 12  # Views on views [kalman 1.0 | -]
C_LEAST_SIDE = 4  # A matrix product with a shorter side is a nest like any other [- | -]
C_LEAST_PRODUCTS = 512  # And so is one with fewer multiplications [- | -]
C_BLAS_SIDE = 192  # With a shorter side, BLAS spends too long on copies [gru 1.0 | mlp_large in 5MiB 0.9]
C_STEPS_LOOKED_PAST = 48  # By a nest, for another to join [transformer 1.1 | -]
C_MOST_STATEMENTS = 48  # In one nest [lstm 1.0 | -]
C_SMALL_STEP_BYTES = 1 << 12  # Under a budget, only steps that write less may be moved [lstm in 1MiB 1.0 | -]
C_SUM_BYTES = 1 << 16  # The largest array that each task may have its own copy of [lstm 1.0 | -]
C_LARGEST_SUM_BYTES = 1 << 22  # Or this large, if each element is added to often [- | -]
C_WORK_PER_SUM = 16  # How often [- | factorisation 3.1]
C_WIDEST_HALO = 8  # How far a block may add into its neighbours' parts [- | -]
C_BLOCK_MATRIX_BYTES = 1 << 16  # The largest matrix that each block may be multiplied by [gru 0.8 | -]
C_REGION_SECONDS = 3e-5  # A shorter run of nests gains nothing from blocks or threads [contrastive 0.8 | logistic 1.6]
C_WEIGHTY_SHARE = 0.03  # Of a region's time, from which a member has a say in its shape [- | batch_norm 1.0]
C_TASK_SECONDS = 4e-6  # The least work that a thread takes at a time [contrastive 1.8 | poisson 0.9]
C_BLOCK_BYTES = 1 << 14  # That a nest touches in one block [mlp_large in 5MiB 1.4 | denoising 1.9]
# Under a budget, for all the tasks' copies of sums [mlp_large in 5MiB 1.0 | mlp_large in 5MiB 1.1]
C_FRUGAL_SUMS_BYTES = 1 << 14
# Of such copies to clear and add up, for each second of other work [sinkhorn 0.8 | softmax_regression 0.8]
C_SUMS_BYTES_PER_SECOND = 1e8
C_PRODUCT_ROWS = 48  # In a block, for a matrix product to run well [mlp_large 1.1 | softmax_regression 0.9]
C_SYMMETRIC_DEPTH = 128  # Terms in a sum, from which half the work of `a.T @ a` beats fusing it [- | -]
C_SHORTEST_RUN = 256  # Elements in a block, where the loop that is cut is the innermost [poisson 1.0 | poisson 0.9]
C_SMALL_MATRIX = 12  # Up to this size, matrices are factorised inline, one in each lane [- | -]
C_ROTATED_MATRIX = 8  # And up to this, their eigenvalues are found so [- | -]
C_ROUTINE_LINES = 32  # In a block, for a routine to fill its vectors and to pay for its set-up [- | -]
C_THREADED_MATRIX = 768  # From this size, LAPACK uses its own threads, as in `blas.h` [- | -]
C_FOLDED_TRANSFORM = 2048  # From this length, a few Fourier transforms are done as many short ones [- | -]
C_FEW_TRANSFORMS = 4  # Fewer than this [- | -]
C_MOST_TASKS = 64  # That a region with sums is divided into [curve_fit 1.1 | gaussian_process 0.8]
C_MOST_MEMBERS = 2048  # Nests in a region [- | -]
C_MOST_PASSED = 24  # Steps that do not fit, before a region stops growing [contrastive 1.0 | -]
C_SHORT_LOOP = 8  # Iterations of a loop that is worth unrolling inside the vector loop [poisson 1.2 | hmm 1.0]
C_HORIZONTAL_COST = 8  # Instructions to add up a vector's lanes [poisson 1.2 | poisson 0.9]
C_TILE = 128  # Elements of the inner loop, where an access strides across it [sinkhorn 0.9 | gaussian_process 1.1]
C_FEW_VECTORS = 8  # A row of no more can stay in registers [- | -]
C_WIDE_RUN = 8  # Vectors in a row, from which ones of twice the width pay [- | -]
C_MOST_UNROLLED = 128  # Instructions [gmm 1.1 | mlp_large in 5MiB 0.9]
C_STAGE_COST = 32  # Instructions in one stage of a loop: about one exp or tanh [hierarchical 0.9 | gru 0.9]
C_MOST_INLINED = 60  # Calls of exp and its kin; each inlined one adds to the build's time [- | -]

LARGEST_DRAW_AHEAD = 1024  # Random numbers in a step, past which a call for each step costs little [- | -]
LARGEST_SETTING = 32  # Values in an installed package's own container; one with more is a registry [- | -]
LARGEST_TABLE = 256  # Entries in a dict with no arrays that its object holds in public, likewise [- | -]

# Averaging over processes
BUCKET_BYTES = 25 << 20  # A bucket of gradients closes at this size, as in PyTorch's DistributedDataParallel [- | -]
FEWEST_BUCKETS = 4  # So that a small model's averaging overlaps its backward pass too [- | -]
