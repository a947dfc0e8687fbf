-- One shard. A field of 8 bytes is a block key, and its value a holder set: groups of 4 bytes, each
-- a slot divided by 16 and then a bit for each of those 16 slots, in rising order.
-- A slot that is in use has a stamp. Every write names the stamp that it expects, and sets the next.
local function stamp_field(slot)
  return string.format('token%07d', slot)
end

-- `alone` is the holder set that has just the slot.
local function with_slot(holders, alone, is_holder)
  local group, mask = struct.unpack('<HH', alone)
  local start, stop, bits = #holders + 1, #holders + 1, 0
  for at = 1, #holders, 4 do
    local found, found_bits = struct.unpack('<HH', holders, at)
    if found >= group then
      start, stop = at, at
      if found == group then
        stop, bits = at + 4, found_bits
      end
      break
    end
  end
  bits = is_holder and bit.bor(bits, mask) or bit.band(bits, bit.bnot(mask))
  return holders:sub(1, start - 1) .. (bits > 0 and struct.pack('<HH', group, bits) or '') .. holders:sub(stop)
end

-- Sets fields, which `kept` has each before its value, and deletes those that are `gone`.
local function store(kept, gone)
  if #gone > 0 then
    redis.call('HDEL', key, unpack(gone))
  end
  if #kept > 0 then
    redis.call('HSET', key, unpack(kept))
  end
end

-- Makes the writes of many slots, and returns the numbers of those whose stamps were not the expected ones.
-- ARGV[2] has each write's number, its slot as a holder set, the stamp that it expects and the one that it sets.
-- ARGV[3] has the fields of those stamps, and then the keys, in order. A key that changes again is repeated.
-- ARGV[4] has an action for each key: twice its write's number, and 1 more for a gain.
if verb == 'write' then
  local num_writes, num_keys = #ARGV[2] / 46, #ARGV[4] / 2
  local fields = {struct.unpack(string.rep('c12', num_writes) .. string.rep('c8', num_keys), ARGV[3])}
  fields[#fields] = nil
  local actions = {struct.unpack('<' .. string.rep('H', num_keys), ARGV[4])}
  local values = redis.call('HMGET', key, unpack(fields))
  local slots, refused, kept, gone, num_kept, num_gone = {}, {}, {}, {}, 0, 0
  for i = 1, num_writes do
    local number, alone, expected, stamp = struct.unpack('<Hc4c20c20', ARGV[2], 46 * i - 45)
    if values[i] == expected then
      slots[2 * number], slots[2 * number + 1] = alone, alone
      kept[num_kept + 1], kept[num_kept + 2], num_kept = fields[i], stamp, num_kept + 2
    elseif values[i] ~= stamp then
      refused[#refused + 1] = number
    end
  end
  local results, holders = {}, nil
  for i = num_writes + 1, num_writes + num_keys do
    local field, action, old = fields[i], actions[i - num_writes], values[i] or ''
    local alone = slots[action]
    holders = holders or old
    if alone and (holders == '' or holders == alone) then
      holders = action % 2 == 1 and alone or ''
    elseif alone then
      local known = results[action] or {}
      results[action], known[holders] = known, known[holders] or with_slot(holders, alone, action % 2 == 1)
      holders = known[holders]
    end
    if fields[i + 1] ~= field then
      if holders == '' and old ~= '' then
        gone[num_gone + 1], num_gone = field, num_gone + 1
      elseif holders ~= old then
        kept[num_kept + 1], kept[num_kept + 2], num_kept = field, holders, num_kept + 2
      end
      holders = nil
    end
  end
  store(kept, gone)
  return refused
end

-- Makes the shard if it is new, and has it count the slots up to this one.
local function make_room(slot, identity)
  if not format then
    redis.call('HSET', key, 'format', '1', 'id', identity, 'slots', 0)
  end
  if slot >= tonumber(redis.call('HGET', key, 'slots')) then
    redis.call('HSET', key, 'slots', slot + 1)
  end
end

-- Opens the lowest free slots from ARGV[2] on, one for each stamp from ARGV[4] on. It looks at only so many.
-- Returns where to go on, and the slots.
if verb == 'allot' then
  local slot, fields, kept, slots = tonumber(ARGV[2]), {}, {}, {}
  for i = 1, #ARGV + 256 do
    fields[i] = stamp_field(slot + i - 1)
  end
  for i, found in ipairs(redis.call('HMGET', key, unpack(fields))) do
    local stamp = ARGV[4 + #slots]
    if not stamp then
      break
    elseif not found or found == stamp then
      slots[#slots + 1], kept[#kept + 1], kept[#kept + 2] = slot, fields[i], stamp
    end
    slot = slot + 1
  end
  if #slots > 0 then
    make_room(slots[#slots], ARGV[3])
    store(kept, {})
  end
  return {slot, slots}
end

-- Replaces stamps, each given as its slot, the one expected and the new one. An empty stamp is none, so this
-- also opens and frees slots. Returns the shard's identity for each that was as expected.
if verb == 'swap' then
  local fields, kept, gone, verdicts, last_opened, now = {}, {}, {}, {}, nil, {}
  for i = 3, #ARGV, 3 do
    fields[#fields + 1] = stamp_field(tonumber(ARGV[i]))
  end
  for i, found in ipairs(redis.call('HMGET', key, unpack(fields))) do
    local field, slot, expected, stamp = fields[i], unpack(ARGV, 3 * i, 3 * i + 2)
    found = now[field] or found or ''
    verdicts[i] = found == stamp or found == expected
    if found == expected then
      now[field] = stamp
      last_opened = expected == '' and math.max(last_opened or 0, tonumber(slot)) or last_opened
    end
  end
  for field, stamp in pairs(now) do
    if stamp == '' then
      gone[#gone + 1] = field
    else
      kept[#kept + 1], kept[#kept + 2] = field, stamp
    end
  end
  if last_opened then
    make_room(last_opened, ARGV[2])
  end
  store(kept, gone)
  local identity = redis.call('HGET', key, 'id')
  for i = 1, #fields do
    verdicts[i] = verdicts[i] and identity
  end
  return verdicts
end

-- Takes slots out of the next few blocks. Returns the cursor, or nothing if a slot has changed hands.
if verb == 'sweep' then
  local cursor, count, mark, masks = ARGV[2], ARGV[3], ARGV[4], {}
  for i = 5, #ARGV do
    local slot = tonumber(ARGV[i])
    if (redis.call('HGET', key, stamp_field(slot)) or ''):sub(1, #mark) ~= mark then
      return false
    end
    local group = math.floor(slot / 16)
    masks[group] = bit.bor(masks[group] or 0, bit.lshift(1, slot % 16))
  end
  local page, results, kept, gone = redis.call('HSCAN', key, cursor, 'COUNT', count), {}, {}, {}
  local function without_slots(holders)
    local groups = {}
    for at = 1, #holders, 4 do
      local group, bits = struct.unpack('<HH', holders, at)
      bits = bit.band(bits, bit.bnot(masks[group] or 0))
      if bits > 0 then
        groups[#groups + 1] = struct.pack('<HH', group, bits)
      end
    end
    return table.concat(groups)
  end
  for i = 1, #page[2], 2 do
    local field, old = page[2][i], page[2][i + 1]
    if #field == 8 then
      results[old] = results[old] or without_slots(old)
      if results[old] == '' then
        gone[#gone + 1] = field
      elseif results[old] ~= old then
        kept[#kept + 1], kept[#kept + 2] = field, results[old]
      end
    end
    -- A small hash comes whole, whatever the count, and `unpack` takes only a few thousand values.
    if #kept + #gone >= 4096 or i + 1 == #page[2] then
      store(kept, gone)
      kept, gone = {}, {}
    end
  end
  return page[1]
end
