-- One stream's saved ledger: a head, and the pieces numbered from `first` to before `next`.
-- Pieces from `oldest` to before `first` are left from an earlier checkpoint.
local fence = tonumber(ARGV[2])
local state = redis.call('HMGET', key, 'fence', 'step', 'oldest', 'first', 'next')

-- Shuts out every writer with a lower fence. Returns the state, which has a higher fence if this failed.
if verb == 'take' then
  if not format then
    redis.call('HSET', key, 'format', '1', 'oldest', 0, 'first', 0, 'next', 0)
  end
  if not format or tonumber(state[1]) <= fence then
    redis.call('HSET', key, 'fence', ARGV[2], 'step', 0)
    -- Pieces that never got their head may hold token ids.
    local unfinished = tonumber(state[5] or 0)
    while redis.call('HDEL', key, unfinished) == 1 do
      unfinished = unfinished + 1
    end
  end
  return redis.call('HMGET', key, 'fence', 'first', 'next', 'head')
end

if verb == 'erase' then
  return format and tonumber(state[1]) <= fence and redis.call('UNLINK', key)
end

-- Adds a piece, or replaces one. With a head, it also says which pieces now count. Returns nothing if a step is missing.
local step, number, piece, head, first = tonumber(ARGV[3]), tonumber(ARGV[4]), ARGV[5], ARGV[6], ARGV[7]
if tonumber(state[1]) ~= fence or tonumber(state[2]) < step - 1 then
  return false
end
local oldest = tonumber(state[3])
if tonumber(state[2]) < step then
  if piece ~= '' and head ~= '' then
    redis.call('HSET', key, 'step', ARGV[3], ARGV[4], piece, 'head', head, 'first', first, 'next', number + 1)
  elseif piece ~= '' then
    redis.call('HSET', key, 'step', ARGV[3], ARGV[4], piece)
  else
    redis.call('HSET', key, 'step', ARGV[3], 'head', head, 'first', first, 'next', ARGV[4])
  end
  if head ~= '' then
    local stop = math.min(tonumber(first), oldest + 256)
    if oldest < stop then
      for old = oldest, stop - 1 do
        redis.call('HDEL', key, old)
      end
      oldest = stop
      redis.call('HSET', key, 'oldest', oldest)
    end
  end
end
return oldest
