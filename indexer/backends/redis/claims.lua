-- The live claims of all replicas, each under its id, and a ring of the last changes, numbered up to `next`.
-- A claim starts with the time of its end. A change is the replica that added a claim, or 0s, and the id.
local KEPT_CHANGES, MAKER_BYTES = 16384, 16
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- Returns the time, the generation and `next`. If the ring still has the changes from `start` on, it then
-- gives the number of the first that it leaves out, and each changed id with its claim, or with nil.
if verb == 'read' then
  local reader, start, most = ARGV[2], tonumber(ARGV[4]), tonumber(ARGV[5])
  local head = redis.call('HMGET', key, 'generation', 'next')
  local stop = tonumber(head[2] or 0)
  local reply = {now, head[1], stop}
  if head[1] == ARGV[3] and start <= stop and start >= stop - KEPT_CHANGES then
    reply[4] = math.min(stop, start + most)
    for number = start, reply[4] - 1 do
      local change = redis.call('HGET', key, number % KEPT_CHANGES)
      if change and string.sub(change, 1, MAKER_BYTES) ~= reader then
        local id = string.sub(change, MAKER_BYTES + 1)
        reply[#reply + 1] = id
        reply[#reply + 1] = redis.call('HGET', key, id)
      end
    end
  end
  return reply
end

if not format then
  redis.call('HSET', key, 'format', '1', 'generation', ARGV[2], 'next', 0)
end
local first = tonumber(redis.call('HGET', key, 'next'))
local stop = first
local function note(maker, id)
  redis.call('HSET', key, stop % KEPT_CHANGES, maker .. id)
  stop = stop + 1
end

if verb == 'add' then
  local maker, id, record, span = ARGV[3], ARGV[4], ARGV[5], tonumber(ARGV[6])
  redis.call('HSET', key, id, string.format('%.0f ', now + span) .. record)
  note(maker, id)
else
  -- An `end` is noted even without its claim, which some replica may still hold. A `lapse` is not.
  for i = 3, #ARGV do
    if redis.call('HDEL', key, ARGV[i]) == 1 or verb == 'end' then
      note(string.rep('0', MAKER_BYTES), ARGV[i])
    end
  end
end
redis.call('HSET', key, 'next', stop)
return {redis.call('HGET', key, 'generation'), first, stop}
