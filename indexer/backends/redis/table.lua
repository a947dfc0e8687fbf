-- The stream table. `version` gets a new random value whenever a score would read the table differently.
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local version = ARGV[2]

local function digits(number)
  return string.format('%.0f', number)
end

-- The last edits are kept in a ring, each as the version that it made and its stream, if it has one.
local RING = 512

local function is_edit(number, made)
  return (redis.call('HGET', key, 'edit' .. number % RING) or ''):sub(1, #made + 1) == made .. ' '
end

local function note_edit(stream)
  local last = redis.call('HMGET', key, 'edits', 'version')
  local number = tonumber(last[1] or 0)
  -- An older release notes no edits. Nobody may follow the ring across one of its versions.
  number = number + (is_edit(number, last[2] or '') and 1 or RING)
  redis.call('HSET', key, 'version', version, 'edits', digits(number), 'edit' .. number % RING, version .. ' ' .. stream)
end

if verb == 'renew' then
  local writer, lease, span, generation, settle = ARGV[3], cjson.decode(ARGV[4]), tonumber(ARGV[5]), ARGV[6], ARGV[7]
  if not format then
    redis.call('HSET', key, 'format', '1', 'generation', version, 'version', version, 'ready', '0', 'leases', '{}')
  end
  local current = redis.call('HGET', key, 'generation')
  local leases = cjson.decode(redis.call('HGET', key, 'leases'))
  local before = leases[writer]
  if generation ~= '' and generation ~= current then
    -- The table was lost. Other writers get a moment to notice, before scores trust the new one.
    lease.is_refilling = true
    redis.call('HSET', key, 'ready', digits(now + settle))
  end
  local has_changed = not before or span == 0 or before.is_refilling ~= lease.is_refilling
    or before.is_lagging ~= lease.is_lagging or (before.refused_streams == 0) ~= (lease.refused_streams == 0)
  lease['until'] = now + span
  -- If the writer's last renewal is missing, other writes may be too. Its level is void until it has checked.
  local renewed = before and before.renewed or 0
  local is_set_back = renewed < lease.renewed
  if is_set_back then
    lease.level, lease.renewed = 0, renewed
  else
    lease.renewed = now
  end
  leases[writer] = lease
  for name, other in pairs(leases) do
    if other['until'] <= now then
      leases[name], has_changed = nil, true
    end
  end
  redis.call('HSET', key, 'leases', next(leases) and cjson.encode(leases) or '{}')
  if has_changed then
    note_edit('')
  end
  return {current, redis.call('HGET', key, 'version'), digits(now), is_set_back and 1 or 0}
end

if not format then
  return false
end

-- Returns the header and the rows edited since a version, as names and values. Nothing if the ring cannot tell.
if verb == 'since' then
  local known, last = tonumber(ARGV[3]), redis.call('HMGET', key, 'edits', 'version')
  local number = tonumber(last[1] or 0)
  if number < known or number - known >= RING or not (is_edit(known, ARGV[4]) and is_edit(number, last[2] or '')) then
    return false
  end
  local names, seen = {'format', 'generation', 'version', 'edits', 'leases', 'ready', 'deletions'}, {[''] = true}
  for each = known + 1, number do
    local stream = string.match(redis.call('HGET', key, 'edit' .. each % RING), ' (.*)')
    if not seen[stream] then
      seen[stream] = true
      for _, kind in ipairs({'o', 'c', 'p', 'forgotten'}) do
        names[#names + 1] = kind .. stream
      end
    end
  end
  return {names, redis.call('HMGET', key, unpack(names)), clock}
end

-- Deletes pods at one stroke: their streams go to nobody, and a note tells the replicas to stop following them.
if verb == 'delete' then
  local notes, fences = cjson.decode(redis.call('HGET', key, 'deletions') or '{}'), {}
  for pod, note in pairs(notes) do
    if note.at < now - tonumber(ARGV[3]) then
      notes[pod] = nil
    end
  end
  for pod, endpoints in pairs(cjson.decode(ARGV[4])) do
    notes[pod] = {at = math.max(now, notes[pod] and notes[pod].at + 1 or 0), endpoints = endpoints}
  end
  redis.call('HSET', key, 'deletions', cjson.encode(notes))
  note_edit('')
  for i, stream in ipairs(cjson.decode(ARGV[5])) do
    local fence = string.match(redis.call('HGET', key, 'o' .. stream) or '0', '^%d+')
    fences[i] = digits(math.max(now, fence + 1))
    redis.call('HDEL', key, 'p' .. stream, 'c' .. stream)
    redis.call('HSET', key, 'o' .. stream, fences[i] .. ' ')
    note_edit(stream)
  end
  return fences
end

-- Writes rows, each given as its stream, owner, progress and metadata. Returns a 1 for each that is that owner's.
if verb == 'publish' then
  local names, fields, verdicts = {}, {}, {}
  for i = 3, #ARGV - 3, 4 do
    names[#names + 1] = 'o' .. ARGV[i]
  end
  for row, owner in ipairs(redis.call('HMGET', key, unpack(names))) do
    local stream, expected, progress, metadata = unpack(ARGV, 4 * row - 1, 4 * row + 2)
    verdicts[row] = owner == expected and '1' or '0'
    if owner == expected then
      fields[#fields + 1], fields[#fields + 2] = 'p' .. stream, progress
      if metadata ~= '' then
        redis.call('HSET', key, 'c' .. stream, metadata)
        note_edit(stream)
      end
    end
  end
  if #fields > 0 then
    redis.call('HSET', key, unpack(fields))
  end
  return table.concat(verdicts)
end

local stream, expected = ARGV[3], ARGV[4]
local owner = redis.call('HGET', key, 'o' .. stream) or ''

-- Gives the stream to a writer, or to nobody, unless its owner has changed. Returns the owner.
if verb == 'acquire' then
  local writer, least_fence = ARGV[5], tonumber(ARGV[6])
  if owner == expected then
    -- The clock keeps fences rising even after the table has been lost.
    owner = digits(math.max(now, least_fence)) .. ' ' .. writer
    if writer == '' then
      redis.call('HDEL', key, 'p' .. stream, 'c' .. stream)
      if ARGV[8] == '1' then
        redis.call('HSET', key, 'forgotten' .. stream, owner)
      end
    elseif ARGV[7] ~= '' then
      redis.call('HSET', key, 'c' .. stream, ARGV[7])
    end
    redis.call('HSET', key, 'o' .. stream, owner)
    note_edit(stream)
  end
  return owner
end

if verb == 'erase' and owner == expected then
  return redis.call('HDEL', key, 'o' .. stream, 'p' .. stream, 'c' .. stream, 'forgotten' .. stream)
end
