#include "examples/series/table.h"
#include "tests/support/scratch.h"
#include "tests/support/values.h"

namespace shardtensor::test {
namespace {

using examples::CsvOptions;

examples::Table table_in(const std::string& text, const CsvOptions& options = {}) {
  const Scratch scratch(World::alone());
  scratch.put("table.csv", text);
  return examples::read_csv(scratch / "table.csv", options);
}

// As "name: value value; ...".
std::string read(const std::string& text, const CsvOptions& options = {}) {
  const examples::Table table = table_in(text, options);
  std::ostringstream out;
  for (size_t column = 0; column < table.names.size(); ++column) {
    out << (column == 0 ? "" : "; ") << table.names[column] << ':';
    for (const double value : table.columns[column]) out << ' ' << value;
  }
  return out.str();
}

std::string in_utf16(const std::string& ascii) {
  std::string wide = "\xff\xfe";
  for (const char letter : ascii) wide += {letter, '\0'};
  return wide;
}

TEST_CASE("one table reads the same however it was saved") {
  // NOLINTBEGIN(bugprone-suspicious-missing-comma)
  const std::vector<std::string> texts = {
      "date,a,b\n2020-01-01,1.5,-2\n2020-01-02,,1234.5\n2020-01-03,3,4",
      "\ufeffa,b\r\n1.5,-2\r\nNA,1234.5\r\n3,4\r\n\r\n",
      "a;b;\r1,5;−2;\r#N/A;1.234,5;\r3;4;\r",
      "a,b\n-,-\n1.5,-2\n#N/A,1234.5\n3,4\n",
      "sep=|\na|b\n1.5|-2\n-|1'234.5\n3|4e0\n",
      "\"when, exactly\",\"a\",b\n\"1 Jan,\n2020\",\"1,5\",-2\n\"\"\"x\"\"\",,\"1 234,5\"\ny,3,4\n",
      "Report of "
      "2020;;\nStation;42;\n\n;;\nday;a;b\n;kg;m\nMon;1.5;-2\n\nTue;null;1234.5\n;;\nWed;3;"
      "4\nTotal;4.5;1236.5\nSource: us;;\n",
      "# made by hand\n  a     b\n  1.5  -2\n  nan  1234.5\n  3\t4\n",
      ",a,b\n0,1.5,-2\n1,,1234.5\n,a,b\n2,3,4\n",
      "\"a\",\"b\"\n\"1\",1.5,-2\n\"2\",NA,1234.5\n\"3\",3,4\n",
      "date, a, b\n2020-01-03, 3, 4\n2020-01-02, , \"1,234.5\"\n2020-01-01, 1.5, -2\n",
      in_utf16("time\ta\tb\r\n10\t1,5\t-2\r\n20\t\t1234,5\r\n30\t3\t4\r\n")};
  // NOLINTEND(bugprone-suspicious-missing-comma)
  for (const std::string& text : texts) {
    CAPTURE(text);
    CHECK(read(text) == "a: 1.5 nan 3; b: -2 1234.5 4");
  }
  CHECK(read("1.5,2\n,\n3,4\n") == "column 1: 1.5 nan 3; column 2: 2 nan 4");
  CHECK(read("Readings\nlevel\n1.5\nNA\n3\n") == "level: 1.5 nan 3");
  CHECK(read(",0,1\n0,5,6\n1,7,8\n") == "0: 5 7; 1: 6 8");
  CHECK(read("level\n1\n2\n\n4\n") == "level: 1 2 nan 4");
  CHECK(read("day,a\n2020-01,1\n2020-02,2\n2020-03,\n") == "a: 1 2 nan");
  CHECK(read("a,b\n1.234,5\n") == "a: 1.234; b: 5");
  CHECK(read("T,p\n5,6\n4,8\n") == "T: 5 4; p: 6 8");
  CHECK(read("id,a,b\n7,1,2\n9,3,4\n", {.columns = {"b", "1"}}) == "b: 2 4; id: 7 9");
}

TEST_CASE("a file that is wrong or could be read in two ways names its cause") {
  EXPECT_ERROR(read("a;b\n1.234;5\n2.500;6\n"), "line 2", "1.234", "--decimal");
  CHECK(read("a;b\n1.234;5\n2.500;6\n", {.decimal = ','}) == "a: 1234 2500; b: 5 6");
  EXPECT_ERROR(read("a\n1,5\n2,25\n3\n"), "line 2", "one number or two");
  CHECK(read("a\n1,5\n2,25\n3\n", {.decimal = ','}) == "a: 1.5 2.25 3");
  EXPECT_ERROR(read("a;b\n1.5;5\n2,5;6\n"), "mixes decimal marks", "line 2", "line 3");
  EXPECT_ERROR(read("a,b\n1,2\n3,4\n5,x\x1b\n6,7\n"), "line 4", "\"x\\033\" under \"b\"");
  EXPECT_ERROR(read("a,b\n1,2\n3,4\n5,inf\n"), "line 4", "finite");
  EXPECT_ERROR(read("a,b\n1,2\n#DIV/0!,4\n5,6\n"), "line 3");
  EXPECT_ERROR(read("a,b\n\"3,327\",5\n"), "3,327", "--decimal");
  EXPECT_ERROR(read("a,b,c\n1,2,3\n4,5,6\n7,8"), "line 4 has 2 cells");
  EXPECT_ERROR(read("a,b\n1,2\n", {.columns = {"c"}}), "no column \"c\"");
  EXPECT_ERROR(read("a,b\n"), "no column of numbers");
  EXPECT_ERROR(read(""), "no column of numbers");
  EXPECT_ERROR(read(std::string("PK\3\4\0", 5)), "not text");
}

}  // namespace
}  // namespace shardtensor::test
