-- One key's use, counted for all workers and instances. It mirrors `Meter` in limits.py.
-- Times are in milliseconds. Returns the epoch, the time, and the wait for each limit.
local worker, epoch = ARGV[1], ARGV[2]
local numbers = {}
for i = 3, #ARGV do numbers[i - 2] = tonumber(ARGV[i]) end
local clock, offset, lease, held, minute_tokens, day_tokens, estimate = unpack(numbers, 1, 7)
local limits = {unpack(numbers, 8, 10)}  -- 0 for none. `estimate` is -1 unless a request is to count.

local SPANS, STEPS = {60000, 60000, 86400000}, {1000, 1000, 900000}
local WAIT_FOR_RUNNING = 1000
local YEAR = 365 * 86400  -- A short expiry would pass in one step of Redis's clock.

local time = redis.call('TIME')
local redis_clock = time[1] * 1000 + math.floor(time[2] / 1000)
local sound, state = pcall(cmsgpack.unpack, redis.pcall('GET', KEYS[1]))
if not (sound and type(state) == 'table' and state.windows) then
  state = {epoch = worker .. clock, now = 0, windows = {{}, {}, {}}, holders = {}}
elseif state.epoch == epoch then
  -- The count has its own time, which moves with the workers' monotonic clocks.
  state.now = math.max(state.now, clock + offset)
else
  -- A worker's first call. Time has passed only as far as its clock and Redis's agree.
  local passed = math.min(redis_clock - state.redis_clock, clock - state.clock)
  state.now = state.now + math.max(passed, 0)
end
state.redis_clock, state.clock = redis_clock, clock
local now = state.now

-- A window is a flat list: a step's start, its use, the next step's start, and so on.
local function add(i, amount)
  local window, start = state.windows[i], now - now % STEPS[i]
  if window[#window - 1] == start then
    window[#window] = window[#window] + amount
  elseif amount > 0 then
    window[#window + 1] = start
    window[#window + 1] = amount
  end
end
add(2, minute_tokens)
add(3, day_tokens)

local reserved = held
state.holders[worker] = nil
for name, holder in pairs(state.holders) do
  if holder[2] <= now then state.holders[name] = nil else reserved = reserved + holder[1] end
end

local waits = {0, 0, 0}
for i, window in ipairs(state.windows) do
  while window[1] and window[1] + SPANS[i] <= now do
    table.remove(window, 1)
    table.remove(window, 1)
  end
  if limits[i] > 0 then
    local used = 0
    for at = #window, 2, -2 do
      used = used + window[at]
      if used >= limits[i] then
        waits[i] = window[at - 1] + SPANS[i] - now
        break
      end
    end
    if waits[i] == 0 and i > 1 and used + reserved >= limits[i] then waits[i] = WAIT_FOR_RUNNING end
  end
end

if estimate >= 0 and waits[1] + waits[2] + waits[3] == 0 then
  add(1, 1)
  held = held + estimate
end
if held > 0 then state.holders[worker] = {held, now + lease} end
redis.call('SET', KEYS[1], cmsgpack.pack(state), 'EX', YEAR)
return {state.epoch, now, unpack(waits)}
